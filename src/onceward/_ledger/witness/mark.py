"""What one process leaves with a witness. It has digests, times and counts, and no user's value."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pydantic_core import from_json, to_json

from ..connection import Line


class Mark(NamedTuple):
    """Times are the database's, in microseconds."""

    slot: str  # starts with the witness's site and a colon
    visit: int = 0  # counts the processes that have had the slot
    anchor: str = ""  # tells the file that it was written to from a copy
    address: str = ""  # a digest of where the ledger was reached
    run: str = ""  # of the server, which the rest is about
    stamped: int = 0  # when the process last stamped that run
    kept: int = 0  # its latest stamp that no mere crash can have lost
    records: tuple[tuple[str, int, str], ...] = ()  # since then: a stream, a place, a seal's end

    @property
    def name(self) -> str:
        """What the ledger knows the process by."""
        return f"{self.slot}:{self.visit}"

    def speaks_for(self, name: str) -> bool:
        """Whoever took a slot had checked its mark, and has stamped the run since."""
        slot, _, visit = name.rpartition(":")
        return slot == self.slot and visit.isdecimal() and int(visit) <= self.visit

    def encoded(self) -> bytes:
        body = to_json(self)
        return b"%08x %b" % (zlib.crc32(body), body)

    @staticmethod
    def decoded(data: bytes) -> "Mark | None":
        """None for anything that is torn, or is no mark."""
        check, _, body = data.rstrip().partition(b" ")
        if not body or check != b"%08x" % zlib.crc32(body):
            return None
        mark = Mark(*from_json(body)[: len(Mark._fields)])
        return mark._replace(records=tuple((s, n, seal) for s, n, seal in mark.records))


class Witness(Protocol):
    """Each process that can send has a slot here for its mark. A failure is an `Error`."""

    site: str  # a digest of where this is
    named: bool  # by the user, so that nothing is sent without it

    async def open(self, ledger_id: str) -> None:
        """Creates nothing."""

    async def check(self, ledger: Line) -> None:
        """Refuses a place that cannot serve that ledger."""

    async def read(self) -> list[Mark]: ...

    async def take(self, address: str) -> Mark:
        """Takes a slot, durably. Its mark still says all that its last holder knew."""

    async def write(self, mark: Mark) -> None:
        """The mark outlasts this process at once, and a power cut within a second or so."""

    async def drop(self, marks: Sequence[Mark]) -> None:
        """These are of no more use, unless they have changed since they were read."""

    def sever(self) -> None: ...

    async def close(self) -> None: ...
