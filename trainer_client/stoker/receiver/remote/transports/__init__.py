"""In the receiver: the control and data connections to one worker, over a Unix socket, ZeroMQ or UCX.

Of `stoker` it imports only `receiver.messages`.
"""
