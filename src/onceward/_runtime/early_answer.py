"""A result that a workflow function is given while it is on its way to the ledger.

That lets the outcome share a commit with what the function asks for next. Nothing that rests on the
result leaves the workflow before the outcome is durable: the next write holds only together with
it, and every other command waits for it.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._core.effect.evidence import Reply
from .._core.effect.key import Key
from .._core.records.identity import canonical
from .._core.workflow.outcome import Answer
from .._tasks import settle
from .ports import Call, Superseded
from .store import NotAtOnce, Store
from .stream import Draft, Stream

T = TypeVar("T")

COMMIT_DELAY = 0.001  # for which the writer keeps an outcome, in case the next write comes


class EarlyAnswer:
    """For the first attempt at an effect. `ended` is done once its call has ended."""

    __slots__ = (
        *("_call", "_effect_id", "_ended", "_race", "_record", "_shared", "_store", "_stream"),
        *("_is_awaited", "is_refuted"),
    )

    def __init__(
        self,
        store: Store,
        call: Call,
        stream: Stream[Key],
        effect_id: str,
        ended: asyncio.Future[None],
    ) -> None:
        self.is_refuted = self._is_awaited = False
        self._store, self._call, self._ended = store, call, ended
        self._stream, self._effect_id = stream, effect_id
        # Whichever thread is first sets what was given: a reply, or None for nothing.
        self._race: dict[str, Reply | None] = {}
        self._record: Callable[[Draft], None] | None = None  # drafts the outcome, while on offer
        self._shared: asyncio.Future[bool] | None = None

    # On the thread where the tool has ended.

    def claim(self, reply: Reply) -> bool:
        is_plain = reply.seen == "confirmed" and not reply.unstorable
        return is_plain and self._race.setdefault("given", reply) is reply

    def give(self, reply: Reply, value: Any) -> None:
        if answer_early := self._call.answer_early:
            answer_early(self._call, Answer(reply.result, None, (value,)))

    # On the runtime's loop.

    @property
    def is_given(self) -> bool:
        return self._race.get("given") is not None

    async def offer(self, record: Callable[[Draft], None]) -> bool:
        """Whether the outcome became durable with the next write, if that came at once."""
        if self._is_awaited:
            return False
        self._record, self._shared = record, asyncio.Future()
        timer = self._shared.get_loop().call_later(COMMIT_DELAY, self._withdraw)
        try:
            return await self._shared
        finally:
            timer.cancel()

    def _withdraw(self) -> None:
        if self._record and self._shared:
            self._record = None
            settle(self._shared, False)

    async def change(self, streams: Sequence[Stream[Any]], decide: Callable[[Draft], T]) -> T:
        """As `Store.change`, for a write that rests on the result."""
        if (record := self._record) and (shared := self._shared):
            self._record = None

            def both(draft: Draft) -> T:
                record(draft)
                if not self._is_borne_out(draft.state(self._stream)):
                    raise NotAtOnce
                return decide(draft)

            try:
                answer = await self._store.change_at_once([self._stream, *streams], both)
            except NotAtOnce:
                pass
            else:
                settle(shared, True)
                return answer
            finally:
                settle(shared, False)
        await self.wait()
        return await self._store.change(streams, decide)

    async def wait(self) -> None:
        """Until the outcome is durable. Raises unless it is what the function was given."""
        if not self._ended.done():
            self._is_awaited = True
            self._withdraw()
            await asyncio.shield(self._ended)
        if self.is_refuted:
            raise Superseded(
                f"This run went on with a result of {self._effect_id} that the ledger does not "
                "bear out, so it is run again.",
                workflow_id=self._call.workflow_id,
            )

    def close(self) -> None:
        """Its call has ended, so from now on nothing is given early."""
        if self._race.setdefault("given", None):
            stream = self._stream
            self.is_refuted = bool(stream.fault) or not self._is_borne_out(stream.state)

    def _is_borne_out(self, key: Key) -> bool:
        effect, reply = key[self._effect_id], self._race["given"]
        if not reply or effect.state != "confirmed" or effect.unstorable or effect.vouched:
            return False
        return effect.result is reply.result or canonical(effect.result) == canonical(reply.result)
