"""Encrypts and authenticates each message with a key of the job's own."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

_NONCE_BYTES, _SERIAL_BYTES = 12, 8


class Seal:
    def __init__(self, secret: bytes, job: str) -> None:
        key = Scrypt(f"hangdoctor 1 {job}".encode(), length=32, n=2**14, r=8, p=1).derive(secret)
        self._cipher = ChaCha20Poly1305(key)

    def close(self, topic: str, sender: str, serial: int, content: bytes) -> bytes:
        nonce, numbered = os.urandom(_NONCE_BYTES), serial.to_bytes(_SERIAL_BYTES, "big") + content
        return nonce + self._cipher.encrypt(nonce, numbered, f"{topic}/{sender}".encode())

    def open(self, topic: str, sender: str, sealed: bytes) -> tuple[int, bytes] | None:
        """None unless a holder of the secret wrote it, as that sender and on that topic."""
        try:
            numbered = self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], f"{topic}/{sender}".encode())
        except (InvalidTag, ValueError):
            return None
        return int.from_bytes(numbered[:_SERIAL_BYTES], "big"), numbered[_SERIAL_BYTES:]
