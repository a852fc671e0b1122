"""The rig's side of a cycle's messages: it deals the bus's own faults, and gathers the facts."""

import asyncio
import random
from collections import Counter

from ...._app.host import Host
from ...._bus.session import BusSession
from ...._core.messaging.message import Letter, message_stream
from ...._ops.ledger import LedgerSession
from ...._ops.session import OperatorSession
from .. import terms
from ..blows import Dealer
from ..crew import Crew, until
from ..database import Database
from ..script import WORKERS, Script
from . import partner
from .journal import ACKNOWLEDGED, BEGUN, ENDED, Journal
from .plan import DESTINATION, WORKFLOW, Item, Kind
from .verdict import REPLY_LOST, TAMPERED, Facts

_VICTIM = Item("tampered", Kind.TAMPERED)
_CHANGES = (
    "event_id = gen_random_uuid()",
    "effect_id = effect_id || 'x'",
    "log_id = 2",
    "producer_id = 'other'",
    "schema_version = 2",
    "session_epoch = session_epoch + 1",
    "destination = destination || 'x'",
    "route_status = 'done'",
    "issued_at = issued_at + interval '1 microsecond'",
    "payload_digest = ''",
    "payload = payload || ' '::bytea",
)
_OPEN = f"label = '{WORKFLOW}' AND state NOT IN ('committed', 'aborted')"
# One statement, since a message can start a workflow and a workflow can send a message.
_AT_WORK = f"""
    SELECT 1 FROM onceward.streams
    WHERE ({_OPEN}) OR (app LIKE 'bus:%' AND state = 'waiting' AND held_at IS NULL) LIMIT 1
"""
_UNFINISHED = """
    SELECT payload FROM onceward.log JOIN onceward.streams ON stream = destination
    WHERE route_status = 'sent' AND state <> 'done'
"""


class Round:
    """`spoilt` is the stream that it has tampered with."""

    def __init__(self, script: Script, database: Database, host: Host, journal: Journal) -> None:
        self._database, self._host, self._journal = database, host, journal
        self._dice = random.Random(f"round:{script.seed}")
        self._partner = partner.Partner(host, journal)
        self._items = [
            *(item for errand in script.errands for item in errand.items),
            *partner.ITEMS,
        ]
        self._tasks: list[asyncio.Task[None]] = []

    async def prepare(self) -> None:
        """Before there are workers, so that none can see the record while it is sound."""
        letter = Letter(terms.APP, DESTINATION, _VICTIM.name, _VICTIM._asdict())
        self._victim = await BusSession(self._host).send(letter)
        self.spoilt = message_stream(self._victim)
        change = self._dice.choice(_CHANGES)
        self._database.sql(f"UPDATE onceward.log SET {change} WHERE destination = '{self.spoilt}'")
        await self._partner.enrol()

    def begin(self, crew: Crew, dealer: Dealer) -> None:
        async def release_handlers() -> None:
            await until(lambda: dealer.dealt, float("inf"), pause=0.05)
            self._journal.struck.touch()

        # Only the transactions of handlers and senders spell it out.
        self._trap = crew.links[self._dice.randrange(WORKERS)].lose_reply("COMMIT\0", "closed")
        self._tasks += map(asyncio.create_task, (self._partner.run(), release_handlers()))

    def end(self) -> None:
        for task in self._tasks:
            task.cancel()

    def is_busy(self) -> bool:
        for task in self._tasks:
            if not task.done():
                return True
            task.result()
        unsent = {item.name for item in self._items} - self._journal.acknowledged()
        return bool(unsent or self._database.sql(_AT_WORK))

    async def facts(self) -> Facts:
        sql, journal = self._database.sql, self._journal
        holds = await OperatorSession(self._host, terms.APP).holds(None)
        decode = (await LedgerSession(self._host).payloads()).decode
        own = Counter({TAMPERED: 1, REPLY_LOST: int(self._trap.answered.is_set())})
        wrong = [*self._partner.wrong]
        if (self._victim, "bad_seal") not in {(hold.effect_id, hold.kind) for hold in holds}:
            wrong.append("The record that was tampered with is not listed as held for its seal.")
        return Facts(
            items=[*self._items, _VICTIM],
            acknowledged={(note.name, note.attempt) for note in journal.read(ACKNOWLEDGED)},
            entries=sql("SELECT what, name, attempt FROM entries ORDER BY n"),
            unfinished={decode(sent)["payload"]["name"] for (sent,) in sql(_UNFINISHED)},
            workflows_open=bool(sql(f"SELECT 1 FROM onceward.streams WHERE {_OPEN}")),
            begun=journal.read(BEGUN),
            ended=journal.read(ENDED),
            injected=own + self._partner.injected,
            wrong=wrong,
        )
