"""Addresses, tokens, encryption and sockets between machines. It may import `messages` and `system`."""
