"""Shared memory for batches, and who has which slot of it. It may import `messages` and `system`."""
