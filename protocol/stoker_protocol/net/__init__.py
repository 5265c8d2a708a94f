"""Addresses, tokens, encryption and sockets between machines.

It may import `ring`, `messages`, `system`, `arguments` and `errors`.
"""
