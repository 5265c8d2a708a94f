"""Tokens, and the keys that follow from them. No message of this module shows a token."""

import hmac
import os
import socket
import struct
from collections.abc import Iterable
from pathlib import Path

from stoker_protocol.arguments import show
from stoker_protocol.errors import AuthError

MIN_LENGTH = 20
VARIABLES = ("STOKER_TOKEN", "STOKER_TOKEN_FILE")
HOW_TO = (
    "Put one in STOKER_TOKEN, or in the file that STOKER_TOKEN_FILE names. To make one: "
    "python -c 'import secrets; print(secrets.token_urlsafe(32))'"
)


def tokens(given: str | None = None) -> tuple[str, ...]:
    """None, one or, during a rotation, two."""
    if given is not None and not isinstance(given, str):
        raise TypeError(f"token must be a string, not a {type(given).__name__}")
    text = given or os.environ.get("STOKER_TOKEN", "")
    if not text and (path := os.environ.get("STOKER_TOKEN_FILE")):
        try:
            text = Path(path).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
            raise AuthError(
                f"the token cannot be read from STOKER_TOKEN_FILE, {show(path)}: {reason}"
            ) from None
    found = tuple(
        dict.fromkeys(part.strip() for part in text.replace(",", "\n").splitlines() if part.strip())
    )
    if len(found) > 2:
        raise AuthError(f"there are {len(found)} tokens, apart by commas or lines, and a rotation takes two")
    if any(len(token) < MIN_LENGTH for token in found):
        raise AuthError(f"the token is too short: it needs at least {MIN_LENGTH} characters. {HOW_TO}")
    return found


def secret(token: str, purpose: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), b"stoker " + purpose, "sha256")


def proofs(own: Iterable[str], role: bytes, nonce: bytes) -> tuple[bytes, ...]:
    return tuple(secret(token, role + b" proof " + nonce) for token in own)


def proven(own: Iterable[str], role: bytes, nonce: bytes, offered: Iterable[bytes]) -> bool:
    return any(hmac.compare_digest(ours, theirs) for ours in proofs(own, role, nonce) for theirs in offered)


def is_same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
