"""The checkpoint file: a heading, a line for each stream, and an envelope that seals them all."""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from .._core.records.envelope import Envelope
from .._core.records.types import Head, Json, Record, Tail
from .._files import durable
from .sealed_file import Kind, Source, envelope_in, envelope_line, failing, line

CHECKPOINT = Kind("checkpoint", longest_line=16 << 10)
STREAM = CHECKPOINT.name


class _Lines:
    """Writes a heading and heads in their one spelling, and sums them up."""

    def __init__(self, file: IO[bytes], ledger_id: str) -> None:
        self.ledger_id = ledger_id
        self.streams = self.records = 0
        self._file = file
        self._sum = hashlib.sha256()
        self._write(CHECKPOINT.heading(ledger_id))

    def add(self, heads: Mapping[str, Head]) -> None:
        for stream, head in heads.items():
            self._write([stream, *head])
            self.streams += 1
            self.records += head.log_id

    def _write(self, value: Json) -> None:
        self._sum.update(text := line(value))
        self._file.write(text)

    @property
    def record(self) -> Record:
        return Record(STREAM, "", {"streams": self.streams, "sha256": self._sum.hexdigest()})


class Draft(_Lines):
    def seal(self, envelope: Envelope) -> None:
        self._file.write(envelope_line(envelope))


@contextlib.contextmanager
def writing(path: Path, ledger_id: str) -> Iterator[Draft]:
    """The file is replaced, durably, only if the block ends well."""
    with failing("write", CHECKPOINT, path), durable.writing(Path(os.path.realpath(path))) as file:
        yield Draft(file, ledger_id)


class Checkpoint(_Lines):
    """A private copy of a file, so that what is compared is what was verified."""

    envelope: Envelope

    def __init__(self, source: Source, copy: IO[bytes]) -> None:
        self._source = source
        super().__init__(copy, source.ledger_id)
        for number, value in source.values:
            if isinstance(value, list) and [*map(type, value)] == [str, int, str]:
                self.add({value[0]: Head(*value[1:])})
            elif envelope := envelope_in(value):
                self.envelope = envelope
                break
            else:
                source.refuse(f"has been changed: line {number} is neither a head nor its seal")
        else:
            source.cut_short()
        source.require_end()

    def require_sealed(self, ledger_id: str, verified: Tail) -> None:
        """`verified` is what the ledger's keys make of its envelope."""
        self._source.require_ledger(ledger_id)
        self._source.require_sealed(verified, self.record)

    def pages(self, size: int) -> Iterator[dict[str, Head]]:
        self._file.seek(0)
        rows = map(json.loads, itertools.islice(self._file, 1, None))
        while page := {row[0]: Head(*row[1:]) for row in itertools.islice(rows, size)}:
            yield page


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Checkpoint]:
    """Its form is checked, and its seal is not yet."""
    with tempfile.TemporaryFile() as copy:
        with failing("read", CHECKPOINT, path), path.open("rb") as file:
            checkpoint = Checkpoint(Source(CHECKPOINT, path, file), copy)
        yield checkpoint
