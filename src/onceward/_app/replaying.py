"""Turns this process into one that can only replay: no app in it can write or send again."""

import asyncio
import functools
import threading
from typing import Any, cast

from .._ledger.postgres import Postgres
from .._ledger.read_only import ReadOnly
from .._runtime.ports import Caller, Code
from .._runtime.session import Work
from .._runtime.session.replay import disarmed
from . import lifetime
from .execute import loop_hooks
from .host import Deliver, Host
from .lifetime import Lifetime
from .scope import InWorkflow, scope, strand

_hosts: dict[Lifetime, Host] = {}
_lock = threading.Lock()


def begin() -> None:
    """For good, since replayed code may leave threads behind. To be called before its import."""
    loop_hooks.install_for_anyio()
    lifetime.stand_in = _host_of


def end() -> None:
    for stopped in [host.stop() for host in list(_hosts.values())]:
        stopped.result()


def _host_of(app: Lifetime) -> Host:
    with _lock:
        if app not in _hosts:
            _hosts[app] = _ReplayHost(app)
        return _hosts[app]


class _ReplayHost(Host):
    """A host with no code takes no work. This one's worker knows the app only to replay it."""

    def __init__(self, app: Lifetime) -> None:
        self._app = app
        super().__init__(app.name, app._url, app._embedded, app._lease, None, sends=False)

    def _connect(self, app: str, url: str, lease: float) -> Postgres:
        return cast(Postgres, ReadOnly(super()._connect(app, url, lease), url))

    def _assemble(self, app: str, url: str, lease: float, code: Code) -> Any:
        return super()._assemble(app, url, lease, disarmed(self._app._code()))

    def _submit(self, work: Work[Any], caller: Caller, deliver: Deliver) -> None:
        """All that a replayed function asks for goes to the worker of its own dry run."""
        inside = scope.get()
        if isinstance(inside, InWorkflow) and inside.app is self._app and inside.session.dry:
            served = functools.partial(inside.session.dry.serve, work, caller, strand())
            return super()._submit(lambda _: served(), caller, deliver)
        super()._submit(work, caller, deliver)

    async def _serve(self, worker: Any, work: Work[Any], caller: Caller) -> None:
        """Code that was stopped is unwound, as at a suspension."""
        try:
            await super()._serve(worker, work, caller)
        except asyncio.CancelledError as over:
            if not self._stopping:
                self.answer(caller, None, asyncio.CancelledError(*over.args))
