"""What an adapter asks of the runtime for an agent's conversation."""

from collections import OrderedDict
from collections.abc import Awaitable
from typing import TypeVar

from ..._core.dedup.agent_repeats import WriteRequest
from ..._core.dedup.conversation_position import Place
from ..._core.effect.state import Effect
from ..._core.workflow.opening import Opening
from ..._core.workflow.outcome import Answer
from ..dedup.conversation import Conversation, Decision, ModelCall
from ..ports import Caller
from ..worker import Worker
from ..workflow import news
from .commands import Commands, Work, command
from .workflows import Session

__all__ = ["AgentSession", "Conversations", "Decision", "ModelCall"]

T = TypeVar("T")

REMEMBERED = 256


class Conversations:
    """The latest ones, whose records are thus not read anew for each call."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, Opening | None], Conversation] = OrderedDict()

    def get(self, worker: Worker, id: str, block: Opening | None) -> Conversation:
        known = self._known.pop((id, block), None)
        if known is None or known.worker is not worker:
            known = Conversation(worker, id, block)
        self._known[id, block] = known
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
        return known


class AgentSession(Commands):
    """One conversation, of an agent that runs in `outer`.

    With a `block`, each of its calls is one turn of that workflow.
    """

    def __init__(
        self, outer: Session, known: Conversations, id: str, block: Opening | None
    ) -> None:
        super().__init__(outer._host)
        self._outer, self._around = outer, outer._around
        self._known, self._id, self._block = known, id, block

    def _in_order(self, work: Work[T]) -> Work[T]:
        return self._outer._in_order(work)

    def _on(self, worker: Worker) -> Conversation:
        return self._known.get(worker, self._id, self._block)

    @command
    def call(
        self, worker: Worker, call: ModelCall, wish: WriteRequest, decision: Decision | None
    ) -> Awaitable[Answer]:
        return self._on(worker).ask(call, wish, decision, self._around())

    @command
    def would_wait(self, worker: Worker, call: ModelCall, wish: WriteRequest) -> Awaitable[bool]:
        return self._on(worker).would_wait(call, wish, self._around())

    @command
    def hear(
        self, worker: Worker, caller: Caller, wish: WriteRequest, effect_id: str, deliberate: bool
    ) -> Awaitable[tuple[Effect, bool]]:
        return self._on(worker).hear(wish, effect_id, deliberate)

    @command
    def allow_repeat(self, worker: Worker, place: Place, effect_id: str) -> Awaitable[str | None]:
        return self._on(worker).allow_repeat(place, effect_id)

    @command
    def reject(self, worker: Worker, place: Place, decision: Decision) -> Awaitable[Effect | None]:
        return self._on(worker).reject(place, decision)

    @command
    def left_behind(self, worker: Worker, place: Place) -> Awaitable[list[Effect]]:
        return self._on(worker).left_behind(place)

    @command
    async def news(self, worker: Worker) -> list[str]:
        """Of the resources that the workflow around the agent has read."""
        run = self._around()
        return await news.of_reads(worker.store, worker.effects, run.workflow) if run else []

    @command
    def end_run(self, worker: Worker, place: Place) -> Awaitable[None]:
        return self._on(worker).end_run(self._around(), place)
