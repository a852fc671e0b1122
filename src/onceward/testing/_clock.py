"""Moves a private ledger's clock under workers that are running, in whichever process."""

import contextlib
import threading
import time
from datetime import datetime
from importlib.resources import files
from typing import Any

import psycopg

from .._core.errors import Unavailable

POLL = 0.02
PATIENCE = 30.0

# With the lock, no statement sees the new clock beside an old lease.
_LOCK = "SET LOCAL lock_timeout = '50ms'; LOCK onceward.leases"
_SKIP = """
    WITH kept AS (
        UPDATE onceward.leases SET expires_at = expires_at + %(seconds)s * interval '1 second'
        WHERE NOT ended
    )
    UPDATE trial.clock SET skipped = skipped + %(seconds)s * interval '1 second'
"""
# Ends what the skip has added to the leases of the dead, and counts who has yet to read the clock.
_BEHIND = """
    WITH behind AS (
        SELECT epoch, clock.skipped - renewals.skipped AS missed,
               backend IN (SELECT pid FROM pg_stat_activity) AS lives
        FROM onceward.leases JOIN trial.renewals USING (epoch), trial.clock
        WHERE NOT ended AND expires_at > clock_timestamp() AND renewals.skipped < clock.skipped
    ), dead AS (
        UPDATE onceward.leases SET expires_at = expires_at - missed FROM behind
        WHERE leases.epoch = behind.epoch AND NOT lives RETURNING leases.epoch
    ), noted AS (
        UPDATE trial.renewals SET skipped = (SELECT skipped FROM trial.clock)
        WHERE epoch IN (SELECT epoch FROM dead)
    )
    SELECT count(*) FROM behind WHERE lives
"""


class Clock:
    def __init__(self, owner: psycopg.Connection[Any]) -> None:
        self._owner, self._turn = owner, threading.Lock()
        owner.execute(files(__package__).joinpath("renewals.sql").read_bytes())
        owner.execute("SET trial.skipping = on")

    def now(self) -> datetime:
        with self._turn:
            now: datetime = self._owner.execute("SELECT clock_timestamp()").fetchall()[0][0]
        return now

    def skip(self, seconds: float) -> None:
        """A worker that is frozen is waited for until its lease has run out in real time."""
        with self._turn:
            self._move(seconds)
            while self._owner.execute(_BEHIND).fetchall()[0][0]:
                time.sleep(POLL)

    def _move(self, seconds: float) -> None:
        give_up = time.monotonic() + PATIENCE
        while time.monotonic() < give_up:
            with contextlib.suppress(psycopg.errors.LockNotAvailable), self._owner.transaction():
                self._owner.execute(_LOCK)
                self._owner.execute(_SKIP, {"seconds": seconds})
                return
            time.sleep(5 * POLL)  # in which the renewals that stood behind it get through
        raise Unavailable(
            f"No time was skipped, since a transaction that has written to the ledger stayed open "
            f"for {PATIENCE:g} seconds. Commit it, or let its handler return, and then skip."
        )
