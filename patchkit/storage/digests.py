"""BLAKE3 digests, written `blake3:<hex>`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from blake3 import blake3

from patchkit.errors import InvalidInput

Buffer = bytes | bytearray | memoryview


class Hasher:
    """A digest of bytes that arrive a chunk at a time."""

    def __init__(self, key: bytes | None = None) -> None:
        self._algorithm, self._state = ("blake3", blake3()) if key is None else ("blake3-keyed", blake3(key=key))

    def update(self, chunk: Buffer) -> None:
        self._state.update(chunk)

    def digest(self) -> str:
        return f"{self._algorithm}:{self._state.hexdigest()}"


def digest_chunks(chunks: Iterable[Buffer], *, key: bytes | None = None) -> str:
    """Digest the concatenated chunks. With a 32-byte `key`, only its holder can test a guess at them."""
    hasher = Hasher(key)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return digest_chunks(iter(lambda: file.read(2**20), b""))


def digest_json(value: Any, *, key: bytes | None = None) -> str:
    """Digest a value's canonical JSON: UTF-8, keys sorted, no white space."""
    try:
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidInput("A name or label holds half of a surrogate pair, which is not valid Unicode.") from None
    return digest_chunks([text], key=key)
