"""The `onceward` objects of a config file, and the mistakes that would have one ignored."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from ..._contracts.format import TIMEOUT, Part, Seconds, Span
from ..._core.errors import Invalid
from ..._core.near_misses import near_miss
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..gateway.ports import Rules
from .identity import LONGEST_NAME

KEY = "onceward"

_DEFAULTS = Rules()
_UNMISTAKABLE = {"contracts", "replay_window"}  # no client has a setting of these names
_SOURCES = {"command", "url", "serverUrl", "httpUrl"}


class OfFile(Part):
    app: str = _DEFAULTS.app
    replay_window: Seconds = _DEFAULTS.replay_window
    workflows: bool = _DEFAULTS.workflows
    require: list[str] = Field(default_factory=list)
    deadline: Span = _DEFAULTS.deadline
    lease: Span = _DEFAULTS.lease


class OfServer(Part):
    contracts: Json = None
    id: Annotated[str, Field(max_length=LONGEST_NAME)] | None = None
    timeout: Span = TIMEOUT
    workspace: Annotated[str, Field(min_length=1)] | None = None


_SETTINGS = {*OfFile.model_fields, *OfServer.model_fields}


def require_in_place(document: dict[str, Json], servers: Mapping[str, Json], where: str) -> None:
    """Clients' unknown keys are ignored, so ours would be too if misspelt or put elsewhere."""
    homes = {id(document), *map(id, servers.values())}
    for path, holder in _objects(document, ""):
        for key, value in holder.items():
            if cause := _fault(key, value, at_home=id(holder) in homes):
                raise Invalid(f"{where}, at {shorten(path + key)}: it would be ignored. {cause}")


def _fault(key: str, value: Json, at_home: bool) -> str | None:
    inner = value.keys() if isinstance(value, dict) else {}.keys()
    if not at_home:
        is_ours = inner & _SETTINGS and not inner & _SOURCES and _resembles(key)
        return f'An "{KEY}" object goes at the top, or directly in a server.' if is_ours else None
    if key in _UNMISTAKABLE or (key == "workflows" and value is True):
        return f'It goes in an "{KEY}" object.'
    return f'Write "{KEY}": {{...}}.' if key != KEY and _resembles(key) else None


def _resembles(key: str) -> bool:
    """People put _ or // before a key to switch it off."""
    return key[:1].isalpha() and (key.lower().startswith(KEY) or bool(near_miss(key, [KEY], 0.75)))


def _objects(value: Json, path: str) -> Iterator[tuple[str, dict[str, Json]]]:
    waiting = [(path, value)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict):
            yield path, value
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            # What our own objects hold is checked as they are read.
            if inner and isinstance(inner, dict | list) and key != KEY:
                waiting.append((f"{path}{key}."[-200:], inner))
