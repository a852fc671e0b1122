"""Reads contracts and other JSON that people write. A mistake gets its place and cause."""

import functools
import json
from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import TypeVar, get_args, get_origin

from pydantic import BaseModel, RootModel, ValidationError

from .. import _files
from .._core import strict_json
from .._core.errors import Invalid
from .._core.near_misses import did_you_mean
from .._core.records.identity import shorten
from .._core.records.types import Json
from .format import CONTRACT, ContractFile, ToolContract

M = TypeVar("M", bound=BaseModel)

LARGEST = 16 << 20  # of what a program has written, such as a list of tools
SHIPPED = Path(__file__).with_name("shipped")

_CAUSES = {"extra_forbidden": "there is no such setting", "missing": "it is missing"}


def read_json(path: Path, largest: int = _files.LARGEST) -> Json:
    return parse_json(_files.read_bytes(path, largest), str(path), largest)


def parse_json(data: bytes, where: str, largest: int = LARGEST) -> Json:
    _files.require_size(data, where, largest)
    try:
        found = strict_json.loads(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Invalid(f"{where}, {place}: it is not JSON: {error.msg}.") from None
    except ValueError as error:
        raise Invalid(f"{where} is not JSON: {error}.") from None
    except RecursionError:
        raise _files.too_deep(where) from None
    _files.count_values(found, where)
    return found


def validated(model: type[M], data: Json, where: str, *at: str) -> M:
    """`at` is the path to `data`, if it is a part of a file."""
    if _files.count_values(data, where) > _files.MOST_VALUES:
        raise Invalid(f"{where} has more values than the limit of {_files.MOST_VALUES:,}.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        mistakes = []
        for found in error.errors(include_url=False, include_context=False)[:10]:
            # Pydantic also lists which member of a union it tried.
            steps = [str(s) for s in found["loc"] if s != "bool" and "function-" not in str(s)]
            cause = _CAUSES.get(found["type"], found["msg"].removeprefix("Value error, "))
            cause = "it must be an object" if found["type"] == "model_type" else cause
            place = shorten(".".join([*at, *steps])) or "the top"
            extra = found["type"] == "extra_forbidden" and steps
            hint = did_you_mean(steps[-1], _settings_at(model, steps[:-1])) if extra else ""
            mistakes.append(f"{where}, at {place}: {cause}.{hint}")
        raise Invalid("\n".join(mistakes)) from None


def _settings_at(model: type[BaseModel], steps: list[str]) -> list[str]:
    """Those of the object that `steps` lead to. A step that is no field is a name or an index."""
    for step in ["root", *steps] if issubclass(model, RootModel) else steps:
        if field := model.model_fields.get(step):
            model = next(_models_in(field.annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if get_origin(annotation):
        for inner in get_args(annotation):
            yield from _models_in(inner)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def shipped() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


@functools.cache
def shipped_contracts() -> list[dict[str, ToolContract]]:
    """For each shipped file, its contracts by tool."""
    return [load(name).tools for name in shipped()]


def load(source: str, folder: Path = Path()) -> ContractFile:
    """`source` names a shipped contract file, or is a path from `folder`."""
    path = SHIPPED / f"{source}.json" if source in shipped() else folder / expanduser(source)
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
