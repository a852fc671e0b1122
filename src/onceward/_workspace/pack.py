"""Writes many of git's objects into one pack. libgit2 would make and flush a file for each."""

import hashlib
import itertools
import secrets
import struct
import zlib
from collections import Counter
from io import BufferedRandom, FileIO
from pathlib import Path

from .._files import durable

LARGEST = 1 << 30  # well within the offsets of a version 1 index


class Pack:
    """Uncompressed, since it lasts only as long as its workspace."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"pack-{secrets.token_hex(20)}.pack"
        self._file = BufferedRandom(FileIO(self._path, "x+"), 1 << 20)
        self._offsets: dict[bytes, int] = {}
        self.size = self._file.write(bytes(12))

    def add(self, id: bytes, kind: int, data: bytes) -> None:
        self._offsets[id], rest = self.size, len(data) >> 4
        head = bytearray([kind << 4 | len(data) & 15])
        while rest:
            head[-1] |= 128
            head.append(rest & 127)
            rest >>= 7
        self.size += self._file.write(head) + self._file.write(zlib.compress(data, 0, 9))

    def finish(self) -> None:
        """It counts only once it has its index."""
        with self._file as file:
            file.seek(0)
            file.write(struct.pack(">4sII", b"PACK", 2, len(self._offsets)))
            file.seek(0)
            file.write(checksum := hashlib.file_digest(file, "sha1").digest())
            durable.flush(file)
        starts = Counter(id[0] for id in self._offsets)
        index = struct.pack(">256I", *itertools.accumulate(starts[n] for n in range(256)))
        index += b"".join(struct.pack(">I20s", at, id) for id, at in sorted(self._offsets.items()))
        with durable.writing(self._path.with_suffix(".idx")) as to:
            to.write(index + checksum + hashlib.sha1(index + checksum).digest())

    def abandon(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()
