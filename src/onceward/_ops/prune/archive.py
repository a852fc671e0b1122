"""The archive file: a heading, a line for each envelope, and one more envelope that seals them."""

import contextlib
import fcntl
import hashlib
import itertools
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..._core.records.envelope import Envelope
from ..._core.records.pruned import PRUNED, mark, marks_in
from ..._core.records.types import Head, Json, Record
from ..._files import durable
from ..._ledger.payload import Payloads
from ..._ledger.sealed_file import Kind, Source, envelope_in, envelope_line, failing, line
from ..._ledger.seals import Stretch, stream_of
from .session import PruneSession

ARCHIVE = Kind("archive", longest_line=1 << 30)
SUFFIX = ".jsonl"

MOST_AT_ONCE = 500  # envelopes
MOST_BYTES = 8 << 20

_DRAFT = ".onceward-archive-"


class _Sum:
    def __init__(self, ledger_id: str) -> None:
        self.records = 0
        self.heading = line(ARCHIVE.heading(ledger_id))
        self._sum = hashlib.sha256(self.heading)

    def add(self, envelope: Envelope) -> bytes:
        self._sum.update(text := envelope_line(envelope))
        self.records += 1
        return text

    @property
    def record(self) -> Record:
        return Record(ARCHIVE.name, "", {"records": self.records, "sha256": self._sum.hexdigest()})


class Draft:
    """An archive that does not have its name yet."""

    def __init__(self, path: Path, file: IO[bytes], ledger_id: str) -> None:
        self.path = path
        self.sum = _Sum(ledger_id)
        self._file = file
        file.write(self.sum.heading)

    def add(self, envelope: Envelope) -> None:
        self._file.write(self.sum.add(envelope))

    def seal(self, envelope: Envelope) -> None:
        self._file.write(envelope_line(envelope))
        durable.flush(self._file)


@contextlib.contextmanager
def writing(path: Path, ledger_id: str, replace: bool = False) -> Iterator[Draft]:
    """The file gets its name, durably, only if the block ends well."""
    with failing("write", ARCHIVE, path):
        _clear_drafts(path.parent)
        with durable.writing(path, private=True, replace=replace, prefix=_DRAFT) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield Draft(Path(file.name), file, ledger_id)


def _clear_drafts(folder: Path) -> None:
    """Those of prunes that were killed. Nothing was deleted on the strength of one."""
    for draft in folder.glob(_DRAFT + "*"):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


class Chain(NamedTuple):
    """One stream of an archive."""

    stream: str
    head: Head
    marks: str


def chains(envelopes: Iterable[Envelope], payloads: Payloads) -> Iterator[Chain]:
    for stream, records in itertools.groupby(envelopes, stream_of):
        marks: list[str] = []
        for last in records:
            if last.route_status == PRUNED:
                marks = [marks_in(payloads.decode(last.payload))]
            marks.append(mark(last.payload_digest))
        yield Chain(stream, Head(last.log_id, last.payload_digest), "".join(marks))


def rewrite(path: Path, session: PruneSession, without: Container[str]) -> None:
    """Takes these streams out of an archive, and seals it anew. The folder's lock keeps turns."""
    ledger_id = session.ledger_id().wait()
    with (
        failing("rewrite", ARCHIVE, path),
        durable.locked(path.parent),
        writing(path, ledger_id, replace=True) as draft,
    ):
        for envelope in (old := Reader(path, session)).envelopes():
            if stream_of(envelope) not in without:
                draft.add(envelope)
        at = old.seal.issued_at / 1e6
        draft.seal(session.seal_apart(ARCHIVE.name, draft.sum.record, at).wait())
        for _ in Reader(draft.path, session).envelopes():
            pass


class Reader:
    """What it gives counts only once it has ended, since the file's own seal comes last."""

    seal: Envelope

    def __init__(self, path: Path, session: PruneSession) -> None:
        self._path, self._session, self._ledger_id = path, session, session.ledger_id().wait()
        self._payloads = session.payloads().wait()
        self.streams = 0
        self.sum = _Sum(self._ledger_id)

    def chains(self) -> Iterator[Chain]:
        for chain in chains(self.envelopes(), self._payloads):
            self.streams += 1
            yield chain

    def envelopes(self) -> Iterator[Envelope]:
        """Raises `Invalid` at the first thing that is not as it was written."""
        with failing("read", ARCHIVE, self._path), self._path.open("rb") as file:
            source = Source(ARCHIVE, self._path, file)
            source.require_ledger(self._ledger_id)
            yield from self._verified(source)
            (tail,) = self._session.verified([Stretch(ARCHIVE.name, Head(), [self.seal])]).wait()
            source.require_sealed(tail, self.sum.record)

    def _verified(self, source: Source) -> Iterator[Envelope]:
        heads: dict[str, Head] = {}  # of the stream that the batch before ended in
        for batch in _batches(self._envelopes(source)):
            groups = itertools.groupby(batch, stream_of)
            stretches = [Stretch(name, heads.get(name, Head()), [*all]) for name, all in groups]
            tails = self._session.verified(stretches).wait()
            for tail in tails:
                source.require_sound(tail)
            heads = {stretches[-1].stream: tails[-1].head}
            yield from batch

    def _envelopes(self, source: Source) -> Iterator[Envelope]:
        values: Iterator[tuple[int, Json]] = source.values
        for number, value in values:
            if (envelope := envelope_in(value)) is None:
                source.refuse(f"has been changed: line {number} is no record")
            if envelope.destination == ARCHIVE.name:
                self.seal = envelope
                return source.require_end()
            self.sum.add(envelope)
            yield envelope
        source.cut_short()


def _batches(envelopes: Iterator[Envelope]) -> Iterator[list[Envelope]]:
    batch, size = [], 0
    for envelope in envelopes:
        batch.append(envelope)
        size += len(envelope.payload)
        if len(batch) == MOST_AT_ONCE or size > MOST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
