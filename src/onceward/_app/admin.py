"""The part of an app that a person uses: where things stand, and decisions on them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.effect.contract import seconds
from .._core.effect.key import Key
from .._core.errors import Invalid
from .._core.messaging.message import is_on_bus
from .._core.records.identity import plain
from .._core.safety.holds import Hold
from .._runtime.admin.decisions import Decisions
from .._runtime.admin.status_queries import Status
from .._runtime.stream import Stream
from .._runtime.worker import Worker
from .declare.tool_types import Duration
from .lifetime import Lifetime
from .values import schemas
from .values.codec import Codec

if TYPE_CHECKING:
    from .._bus.admin import MessageAdmin

R = TypeVar("R")

_NO_RESULT: Any = object()


class Admin(Lifetime):
    _max_bytes: int

    async def status(self, workflow_id: str) -> Status:
        """Where a workflow stands. It also takes the id of a message, or of a call outside any."""
        if is_on_bus(workflow_id):
            return await self._at_bus(lambda desk: desk.status(workflow_id))
        return await self._host().ask(lambda worker: worker.desk.status(self.name, workflow_id))

    async def holds(self) -> list[Hold]:
        """Everything that waits for proof or for a person, oldest first."""
        found = await self._host().ask(lambda worker: worker.desk.holds(self.name))
        if inboxes := list(self._inboxes):
            found += await self._at_bus(lambda desk: desk.holds(inboxes))
        return sorted(found, key=lambda hold: hold.since)

    async def resolve(
        self, effect_id: str, *, happened: bool, result: Any = _NO_RESULT, by: str
    ) -> None:
        """Records a person's decision on a held effect or message, whose work then goes on."""
        if is_on_bus(effect_id):
            if result is not _NO_RESULT and result is not None:
                raise Invalid("A message has no result.")
            return await self._at_bus(lambda desk: desk.resolve(effect_id, happened, by))
        given = []
        if result is not _NO_RESULT and (happened or result is not None):
            key, id = await self._host().ask(lambda w: w.desk.effect(self.name, effect_id))
            declared = self._tools.get(key.state[id.removesuffix("u")].contract.tool)
            if declared and id.endswith("u"):
                declared = declared.undo_code
            codec = declared.result if declared else Codec("The result", Any, self._max_bytes)
            stored = codec.store(codec.fitted(result))
            if happened and not declared:
                schemas.require_fit(
                    "The result", (await self._types(key, id)).result, plain(stored)
                )
            given.append(codec.store(codec.check(stored, strict=True)) if happened else stored)

        await self._decide(lambda d: d.resolve(self.name, effect_id, happened, given, by))

    async def look_again(self, effect_id: str, *, by: str) -> None:
        """Has a worker ask the provider about a held effect now, instead of after its pause."""
        await self._decide(lambda d: d.look_again(self.name, effect_id, by))

    async def accept_residue(self, effect_id: str, *, by: str, note: str = "") -> None:
        """Records that an effect which could not be undone may stay."""
        await self._decide(lambda d: d.accept(self.name, effect_id, by, note))

    async def abort(self, workflow_id: str, *, by: str) -> None:
        """Records a person's decision to give up a workflow, which is undone, or a message."""
        if is_on_bus(workflow_id):
            return await self._at_bus(lambda desk: desk.discard(workflow_id, by))
        await self._decide(lambda d: d.abort(self.name, workflow_id, by))

    async def go_on(self, workflow_id: str, *, by: str) -> None:
        """Lets a workflow, or an effect, go on that a bug, a deploy or a crash has held."""
        await self._decide(lambda d: d.go_on(self.name, workflow_id, by))

    async def approve(
        self,
        effect_id: str,
        *,
        by: str,
        args: Mapping[str, Any] | None = None,
        expires_in: Duration | None = None,
    ) -> None:
        """Lets one effect go out, with any arguments corrected, unless the approval expires."""
        lasts = None if expires_in is None else seconds("expires_in", expires_in)
        changes = {}
        if args is not None and not isinstance(args, Mapping):
            raise Invalid("args must map the names of arguments to their corrected values.")
        if args:
            key, id = await self._host().ask(lambda w: w.desk.effect(self.name, effect_id))
            declared = self._tools.get(key.state[id].contract.tool)
            codec = Codec("A corrected argument", Any, self._max_bytes)
            for name, value in args.items():
                changes[name] = (
                    declared.signature.corrected(name, value) if declared else codec.store(value)
                )
            if not declared:
                schemas.require_corrections(await self._types(key, id), key.state[id], changes)
        await self._decide(lambda d: d.approve(self.name, effect_id, by, changes, lasts))

    async def deny(self, effect_id: str, *, by: str, reason: str = "") -> None:
        """Refuses an effect that waits for approval."""
        await self._decide(lambda d: d.deny(self.name, effect_id, by, reason))

    async def react(self, effect_id: str, *, by: str, note: str = "") -> None:
        """Records that the outsider `by` has acted on an effect, which no undo takes back."""
        await self._decide(lambda d: d.react(self.name, effect_id, by, note))

    async def _types(self, key: Stream[Key], id: str) -> schemas.ToolTypes:
        """For a tool whose code is not at hand."""
        host = self._host()
        return await host.ask(lambda _: schemas.of_effect(host.ledger, key.state, id))

    async def _decide(self, decision: Callable[[Decisions], Awaitable[None]]) -> None:
        async def decide(worker: Worker) -> None:
            await decision(worker.decisions)
            worker.hurry()

        await self._host().ask(decide)

    async def _at_bus(self, work: "Callable[[MessageAdmin], Awaitable[R]]") -> R:
        from .._bus.admin import MessageAdmin

        host = self._host()
        return await host.ask(lambda _: work(MessageAdmin(host.bus)))
