"""The statements that only the ledger's owner may run."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import psycopg
from pydantic_core import to_json

from ..._core.errors import Misconfigured, Unavailable
from ..._core.records.envelope import Envelope
from ..._core.records.types import Head
from ..._ledger.connection import options
from ..._ledger.seals import stream_of
from ..._ledger.sql import SQL

COPIED = 200  # records at a time
LEASES = 5000
PATIENCE = 30.0  # for a moment at which nothing is being appended


class Owner:
    def __init__(self, url: str) -> None:
        self._connection = psycopg.connect(**options(url))

    def close(self) -> None:
        self._connection.close()

    def _run(self, name: str, **values: Any) -> list[Any]:
        return self._connection.execute(SQL[name], values).fetchall()

    def require_rights(self, command: str) -> None:
        if not self._run("prune_allowed")[0][0]:
            raise Misconfigured(
                "This role may not delete from the ledger, as no runtime role should. Run "
                f"`onceward {command}` with the --database-url of the database's owner."
            )

    def firsts(self, streams: list[str]) -> dict[str, int | None]:
        """The place of the earliest record that each still has."""
        return dict(self._run("prune_firsts", streams=streams))

    def envelopes(self, heads: Mapping[str, Head]) -> Iterator[Envelope]:
        """As they are stored, and not verified."""
        asked, place = _json(heads), {"stream": "", "log_id": 0}
        while rows := self._run("prune_copy", heads=asked, most=COPIED, **place):
            yield from (envelopes := [Envelope(*row) for row in rows])
            place = {"stream": stream_of(envelopes[-1]), "log_id": envelopes[-1].log_id}

    def arrivals(self) -> Iterator[tuple[str, bytes]]:
        """Each with its body as it is stored."""
        return self._connection.cursor().stream(SQL["arrival_bodies"])

    def delete_behind(self, remainders: Mapping[str, Head]) -> int:
        """Also takes those records' values out of the search index. Gives how many went."""
        values = {"heads": _json(remainders)}
        psycopg.ClientCursor(self._connection).execute(SQL["prune_unindex"], values)
        return int(self._run("prune_behind", **values)[0][0])

    def forget(self, remainders: Mapping[str, Head]) -> set[str]:
        """Deletes those streams that still consist of just this record, and gives their names."""
        give_up = time.monotonic() + PATIENCE
        while time.monotonic() < give_up:
            try:
                cursor = psycopg.ClientCursor(self._connection)
                cursor.execute(SQL["prune_forget"], {"heads": _json(remainders)})
            except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
                time.sleep(0.5)
                continue
            while cursor.nextset():
                pass
            return {stream for (stream,) in cursor.fetchall()}
        raise Unavailable(
            "Stopped, as a transaction that has written to the ledger stays open. Nothing is "
            "lost: run this again once it has ended."
        )

    def outwait_appends(self) -> None:
        """One that has made its check and then stalled could take a place that a prune frees."""
        self.forget({})

    def drop_leases(self, cutoff: float, really: bool) -> int:
        total, last = 0, 0
        while last is not None:
            values = {"after": last, "cutoff": cutoff, "most": LEASES, "really": really}
            ((count, last),) = self._run("prune_leases", **values)
            total += count
        return total


def _json(heads: Mapping[str, Head]) -> str:
    return to_json(heads).decode()
