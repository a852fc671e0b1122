"""Reads contracts and other JSON that people write. A mistake gets its place and cause."""

import functools
import json
from collections import Counter
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from .._core.errors import Invalid
from .._core.identity import shorten
from .._core.records import Json
from .format import CONTRACT, ContractFile, ToolContract

M = TypeVar("M", bound=BaseModel)

LARGEST = 16 << 20
DEEPEST = 100
SHIPPED = Path(__file__).with_name("shipped")

_CAUSES = {"extra_forbidden": "there is no such setting", "missing": "it is missing"}


def read_json(path: Path, largest: int = LARGEST) -> Json:
    try:
        with path.open("rb") as file:
            return parse_json(file.read(largest + 1), str(path), largest)
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None


def parse_json(data: bytes, where: str, largest: int = LARGEST) -> Json:
    if len(data) > largest:
        raise Invalid(f"{where} is larger than the limit of {largest:,} bytes.")
    try:
        found = json.loads(data, object_pairs_hook=_once_each, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Invalid(f"{where}, {place}: it is not JSON: {error.msg}.") from None
    except ValueError as error:
        raise Invalid(f"{where} is not JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(where) from None
    level = [found]
    for _ in range(DEEPEST + 1):
        nested = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [inner for items in nested for inner in items]):
            return found
    raise _too_deep(where)


def _too_deep(where: str) -> Invalid:
    return Invalid(f"{where} is nested deeper than the limit of {DEEPEST} levels.")


def _once_each(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(found := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"one object has {shorten(name)!r} twice")
    return found


def _no_constant(word: str) -> None:
    raise ValueError(f"{word} is no number")


def validated(model: type[M], data: Json, where: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        mistakes = []
        for found in error.errors()[:10]:
            # Pydantic also lists which member of a union it tried.
            steps = (str(s) for s in found["loc"] if s != "bool" and "function-" not in str(s))
            cause = _CAUSES.get(found["type"], found["msg"].removeprefix("Value error, "))
            cause = "it must be an object" if found["type"] == "model_type" else cause
            mistakes.append(f"{where}, at {shorten('.'.join(steps)) or 'the top'}: {cause}.")
        raise Invalid("\n".join(mistakes)) from None


def shipped() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


@functools.cache
def shipped_contracts() -> list[dict[str, ToolContract]]:
    """For each shipped file, its contracts by tool."""
    return [load(name).tools for name in shipped()]


def load(source: str, folder: Path = Path()) -> ContractFile:
    """`source` names a shipped contract file, or is a path from `folder`."""
    path = SHIPPED / f"{source}.json" if source in shipped() else folder / Path(source).expanduser()
    if not path.suffix and not path.exists():
        raise Invalid(f"{source} is no file, nor one of the shipped: {', '.join(shipped())}.")
    return validated(ContractFile, read_json(path), str(path))


def published(definition: Json) -> ToolContract | None:
    """The contract in a tool's own `_meta`."""
    meta = definition.get("_meta")
    if not isinstance(meta, dict) or CONTRACT not in meta:
        return None
    where = f"The contract that {shorten(str(definition.get('name')))} publishes"
    return validated(ToolContract, meta[CONTRACT], where)
