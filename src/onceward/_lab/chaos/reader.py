"""Reads a cycle's ledger as an operator would: through verified records, with no tool code."""

import asyncio
import contextlib
import math
from collections.abc import Iterable
from typing import Any, Self

from ..._app.host import Host
from ..._core.errors import Invalid
from ..._ops.ledger import LedgerSession
from ..._ops.session import OperatorSession
from ..._runtime.session import Status
from . import terms
from .database import Database
from .judge import Evidence

_LEASE = 10
_LOG = """
    SELECT to_jsonb(log), payload FROM onceward.log ORDER BY destination, log_id
"""
_WORKFLOWS = """
    SELECT stream, payload, state FROM onceward.streams JOIN onceward.log ON destination = stream
    WHERE stream ^@ 'workflow:' AND log_id = 1
"""


class Reader:
    def __init__(self, database: Database, app: str = terms.APP) -> None:
        self._database, self._app = database, app

    async def __aenter__(self) -> Self:
        url = self._database.cluster.url()
        self.host = Host("operator", url, False, _LEASE, code=None, sends=False)
        self.operator = OperatorSession(self.host, self._app)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self.host.stop())

    async def statuses(self, ids: Iterable[str]) -> dict[str, Status]:
        """Leaves out workflows that have not begun."""
        found = {}
        for id in ids:
            with contextlib.suppress(Invalid):
                found[id] = await self.operator.status(id)
        return found

    async def states(self) -> dict[str, str]:
        """Of every workflow, by its id, as the index has them."""
        return dict((await self._workflows()).values())

    async def _workflows(self) -> dict[str, tuple[str, str]]:
        decode = (await LedgerSession(self.host).payloads()).decode
        rows = self._database.sql(_WORKFLOWS)
        return {stream: (decode(first)["id"], state) for stream, first, state in rows}

    async def _log(self) -> list[dict[str, Any]]:
        """Each row with its payload's JSON, and with the id of the workflow that it is of."""
        rows, workflows = self._database.sql(_LOG), await self._workflows()
        decrypted = (await LedgerSession(self.host).payloads()).decrypted
        for row, payload in rows:
            row["workflow"] = workflows.get(row["destination"], ("",))[0]
            with contextlib.suppress(ValueError):  # one is tampered with
                row["payload"] = decrypted(payload).decode()
        return [row for row, _ in rows]

    async def evidence(self, statuses: dict[str, Status], spoilt: str | tuple[()]) -> Evidence:
        """`spoilt` starts the names of the streams that are known not to verify."""
        evidence = Evidence(statuses, [], await self._log())
        after = ""
        while chapter := await LedgerSession(self.host).history(after, None, math.inf):
            evidence.events += chapter.events
            evidence.bad_seals += [why for s, why in chapter.faults if not s.startswith(spoilt)]
            after = chapter.last
        return evidence
