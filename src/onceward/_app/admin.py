"""The part of an app that a person uses: where things stand, and decisions on them."""

from collections.abc import Mapping
from typing import Any

from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.messaging.message import is_on_bus
from .._core.records.identity import plain
from .._core.records.types import Json
from .._core.safety.holds import Hold
from .._ops.find.found import Found
from .._ops.session import OperatorSession
from .._runtime.session import Status
from .declare.tool_types import Duration
from .lifetime import Lifetime
from .published_types import PublishedTypes
from .scope import InWorkflow, scope
from .tenants import ambient
from .values.codec import Codec

_NO_RESULT: Any = object()


class Admin(Lifetime):
    _max_bytes: int

    async def status(self, workflow_id: str) -> Status:
        """Where a workflow stands. It also takes the id of a message, or of a call outside any."""
        operator = await self._operator()
        return await operator.status(workflow_id)

    async def holds(self) -> list[Hold]:
        """All that waits for proof or for a person, oldest first. A tenant sees no other's."""
        operator, tenant = await self._operator(), ambient.get()
        found = await operator.holds([] if tenant else list(self._inboxes))
        return [hold for hold in found if tenant is None or hold.tenant in (tenant, None)]

    async def find(self, text: str | int, *, limit: int = 50) -> Found:
        """The app's work with this value as its id, key, tenant or conversation, or in its data."""
        from .._ops.find.finder import Finder

        return await Finder(self._host()).find(text, self.name, limit)

    async def resolve(
        self, effect_id: str, *, happened: bool, result: Any = _NO_RESULT, by: str
    ) -> None:
        """Records a person's decision on a held effect or message, whose work then goes on."""
        given = []
        if is_on_bus(effect_id):
            if result is not _NO_RESULT and result is not None:
                raise Invalid("A message has no result.")
        elif result is not _NO_RESULT and (happened or result is not None):
            given.append(await self._stored_result(effect_id, happened, result))
        operator = await self._operator()
        await operator.resolve(effect_id, happened, given, by)

    async def _stored_result(self, effect_id: str, happened: bool, result: Any) -> Json:
        """Checked by the tool's code, or by its published types if that is not at hand."""
        operator = await self._operator()
        key, id = await operator.effect(effect_id)
        declared = self._tools.get(key[id.removesuffix("u")].contract.tool)
        if declared and id.endswith("u"):
            declared = declared.undo_code
        codec = declared.result if declared else Codec("The result", Any, self._max_bytes)
        stored = codec.store(codec.fitted(result))
        if happened and not declared:
            await PublishedTypes(self._host()).check_result(key, id, "The result", plain(stored))
        return codec.store(codec.check(stored, strict=True)) if happened else stored

    async def look_again(self, effect_id: str, *, by: str) -> None:
        """Has a worker ask the provider about a held effect now, instead of after its pause."""
        operator = await self._operator()
        await operator.look_again(effect_id, by)

    async def accept_residue(self, effect_id: str, *, by: str, note: str = "") -> None:
        """Records that an effect which could not be undone may stay."""
        operator = await self._operator()
        await operator.accept(effect_id, by, note)

    async def abort(self, workflow_id: str, *, by: str) -> None:
        """Records a person's decision to give up a workflow, which is undone, or a message."""
        operator = await self._operator()
        await operator.abort(workflow_id, by)

    async def go_on(self, workflow_id: str, *, by: str) -> None:
        """Lets a workflow, or an effect, go on that a bug, a deploy or a crash has held."""
        operator = await self._operator()
        await operator.go_on(workflow_id, by)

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
            operator = await self._operator()
            key, id = await operator.effect(effect_id)
            declared = self._tools.get(key[id].contract.tool)
            codec = Codec("A corrected argument", Any, self._max_bytes)
            for name, value in args.items():
                changes[name] = (
                    declared.signature.corrected(name, value) if declared else codec.store(value)
                )
            if not declared:
                await PublishedTypes(self._host()).check_args(key, id, changes)
        operator = await self._operator()
        await operator.approve(effect_id, by, changes, lasts)

    async def deny(self, effect_id: str, *, by: str, reason: str = "") -> None:
        """Refuses an effect that waits for approval."""
        operator = await self._operator()
        await operator.deny(effect_id, by, reason)

    async def react(self, effect_id: str, *, by: str, note: str = "") -> None:
        """Records that the outsider `by` has acted on an effect, which no undo takes back."""
        operator = await self._operator()
        await operator.react(effect_id, by, note)

    async def _operator(self) -> OperatorSession:
        """A workflow that acts as one may do so on a result which the ledger has yet to get."""
        inside = scope.get()
        if isinstance(inside, InWorkflow) and inside.session and inside.session.is_ahead:
            await inside.session.catch_up()
        return OperatorSession(self._host(), self.name)
