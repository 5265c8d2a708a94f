"""What protects the data connection: a digest of each pickle always, and AES-GCM on request."""

import hashlib

_HEADER = 16  # see packing.py
TAG = 16


def pickle_start(blob: memoryview) -> int:
    return int.from_bytes(blob[:8], "little")


def digest_of_pickle(blob: memoryview, start: int) -> bytes:
    digest = hashlib.sha256(blob[:_HEADER])
    digest.update(blob[start:])
    return digest.digest()


class Cipher:
    """For one direction of one session. Frames are numbered, so none can be dropped, repeated or moved."""

    def __init__(self, key: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._aead = AESGCM(key)
        self._invalid = InvalidTag
        self._frames = 0

    def seal(self, frame: memoryview) -> bytes:
        return self._aead.encrypt(self._nonce(), frame, None)

    def open_into(self, frame: memoryview, place: memoryview) -> None:
        try:
            if hasattr(self._aead, "decrypt_into"):  # from cryptography 47
                self._aead.decrypt_into(self._nonce(), frame, None, place)
            else:
                place[:] = self._aead.decrypt(self._nonce(), frame, None)
        except self._invalid:
            raise ValueError("a batch was changed on its way") from None

    def _nonce(self) -> bytes:
        self._frames += 1
        return self._frames.to_bytes(12, "little")
