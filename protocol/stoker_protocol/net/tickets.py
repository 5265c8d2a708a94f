"""A ticket admits one data connection to one session. It is `name:password`, and comes in the Welcome."""

import secrets

# Begins a name if the worker also takes the data connection on its listen port. Release 0.1 does not.
_EITHER_PORT = b"+"
# Begins each packet of such a connection to the worker: the ticket, or nothing more, which keeps it alive.
# It is not MessagePack, so no control message looks like it. An empty frame back refuses the ticket.
DATA_LINK = b"\xc1"


def new_name() -> bytes:
    return _EITHER_PORT + secrets.token_hex(8).encode()


def opens_listen_port(ticket: bytes) -> bool:
    return ticket.startswith(_EITHER_PORT)
