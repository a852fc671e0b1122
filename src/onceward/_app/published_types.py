"""Checks a person's word on an effect against the types that its tool's workers have published."""

from collections.abc import Mapping

from .._bus.session import BusCommands
from .._core.effect.key import Key
from .._core.records.types import Json
from .._runtime.session.commands import command
from .values import schemas


class PublishedTypes(BusCommands):
    @command
    async def check_result(self, _: object, key: Key, id: str, what: str, result: Json) -> None:
        types = await schemas.of_effect(self._ledger.tool_types.read, key, id)
        schemas.require_fit(what, types.result, result)

    @command
    async def check_args(self, _: object, key: Key, id: str, changes: Mapping[str, Json]) -> None:
        types = await schemas.of_effect(self._ledger.tool_types.read, key, id)
        schemas.require_corrections(types, key[id], changes)
