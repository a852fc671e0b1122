"""Whether a worker lives, and whether it can take work. Any thread may ask, and never waits."""

import asyncio
import time
from collections.abc import Collection

from ... import _settings
from ..._core.errors import Error
from ..._ledger.bus import indexed_apps
from ..._ledger.connection import Outdated
from ..._ledger.keys.transit import Transit
from ..._ledger.postgres import Postgres
from ..._runtime.worker import Worker

STUCK_AFTER = 60.0
VAULT_PAUSE = 2.0
NOT_RUNNING = "The worker is not running."


class Health:
    """The reasons name no host and quote no error, since anybody who can connect may read them."""

    url: str
    loop: asyncio.AbstractEventLoop

    def __init__(self, app: str | None, inboxes: Collection[str]) -> None:
        self.draining = False
        self.ended = False
        self.worker: Worker | None = None
        self._app, self._inboxes = app, inboxes
        self._beaten = time.monotonic()
        self._asked = False
        self._vault_away = False

    @property
    def apps(self) -> list[str] | None:
        return indexed_apps(self._app, self._inboxes)

    def start(self, url: str, ledger: Postgres, worker: Worker) -> None:
        self.url, self._ledger, self.loop = url, ledger, asyncio.get_running_loop()
        self._vault = _settings.vault()
        self.worker = worker

    def beat(self) -> None:
        """The worker's loop calls it several times a second."""
        self._beaten = time.monotonic()
        if self._asked and self._vault and self.worker:
            self.worker.tasks.spawn(self._probe(self._vault))
            self._vault = None  # it is being watched

    async def _probe(self, vault: _settings.Vault) -> None:
        """An idle worker seals nothing, so it would learn of the vault's absence too late."""
        transit = Transit(vault)
        try:
            while True:
                try:
                    await transit.macs(vault.key, [b"ready"])
                except Error:
                    self._vault_away = True
                else:
                    self._vault_away = False
                await asyncio.sleep(VAULT_PAUSE)
        finally:
            transit.close()

    def why_unhealthy(self) -> str | None:
        """Only what a new process would mend."""
        if self.ended and not self.draining:
            return "The worker has failed."
        if self.worker and not self.draining and isinstance(self._ledger.failure, Outdated):
            return "The ledger's schema needs a newer Onceward."
        if self.worker and not self.draining and time.monotonic() > self._beaten + STUCK_AFTER:
            return "The worker is stuck."
        return None

    def why_not_ready(self) -> str | None:
        self._asked = True
        if why := self.why_unhealthy():
            return why
        if self.draining:
            return NOT_RUNNING if self.ended else "The worker is draining."
        if not self.worker:
            return "The worker is starting."
        failure = self._ledger.failure
        if failure and failure is not self._ledger.vault_failure:
            return "The ledger's database is away."
        if failure or self._vault_away:
            return "The vault is away."
        if not self.worker.lease.holds(self.worker.lease.epoch):
            return "The worker does not hold its lease."
        return None
