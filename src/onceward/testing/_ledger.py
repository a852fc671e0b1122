"""A private ledger for ordinary tests and worker processes, whose clock the test moves."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from .._app.declare.tool_types import Duration
from .._core.effect.contract import seconds
from .._core.errors import Invalid

if TYPE_CHECKING:
    from ._clock import Clock


class Ledger:
    """A new ledger that every app of this process uses, and its subprocesses. See `Rig.ledger`."""

    def __init__(self, url: str, clock: "Clock") -> None:
        self.url = url
        """Its database, as in $ONCEWARD_DATABASE_URL. You can make your own tables there."""
        self._clock: Clock | None = clock

    def now(self) -> datetime:
        """The time by its clock, as for signing a webhook after a skip."""
        return self._open().now().astimezone(UTC)

    def skip(self, duration: Duration, /) -> None:
        """Moves its clock forward at one stroke, and returns once every worker has read it.

        That takes up to a second. Living workers keep their leases, and for dead ones the time
        counts. It does not wait for the work that has come due.
        """
        self._open().skip(seconds("The time to skip", duration))

    def _open(self) -> "Clock":
        if self._clock is None:
            raise Invalid("This ledger is gone. Use it inside `with rig.ledger() as ledger:`.")
        return self._clock


@contextlib.contextmanager
def environment(url: str, key_path: Path) -> Iterator[None]:
    """Leads each setting away from the user's own ledger, key and operators."""
    ours = {
        "ONCEWARD_DATABASE_URL": url,
        "ONCEWARD_KEY_FILE": str(key_path),
        "ONCEWARD_HOME": str(key_path.parent),
        "ONCEWARD_KEY": None,
        "ONCEWARD_OPERATOR_FILE": None,
        "ONCEWARD_VAULT_KEY": None,
        "ONCEWARD_WITNESS": None,
    }
    before = {name: os.environ.get(name) for name in ours}
    _set(ours)
    try:
        yield
    finally:
        _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
