"""Replaces the values that identify a client."""

import secrets
from hashlib import blake2b


class Pseudonymizer:
    """The key is random and is never stored. An unkeyed hash of an address could be reversed by trying them all."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def hash_value(self, value: str) -> str:
        return blake2b(value.encode(errors="surrogatepass"), key=self._key, digest_size=8).hexdigest()
