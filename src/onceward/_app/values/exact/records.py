"""Reads and sets the state of pydantic models and dataclasses, without running their validators."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import PydanticUndefined

from ...._core.records.notes import MISSING
from .classes import is_model, per_class
from .errors import Unfit


class Field(NamedTuple):
    """One declared field. `alias` is its key in the plain JSON, unless it is `excluded`."""

    alias: str
    excluded: bool
    default: Any
    factory: Callable[..., Any] | None


@per_class
def fields(kind: Any) -> dict[str, Field]:
    if (declared := getattr(kind, "__pydantic_fields__", None)) is not None:
        return {name: _of_pydantic(name, info) for name, info in declared.items()}
    return {field.name: _of_dataclass(field) for field in dataclasses.fields(kind)}


def _of_pydantic(name: str, info: Any) -> Field:
    default = MISSING if info.default is PydanticUndefined else info.default
    alias = getattr(info, "serialization_alias", None) or name
    return Field(alias, bool(getattr(info, "exclude", False)), default, info.default_factory)


def _of_dataclass(field: dataclasses.Field[Any]) -> Field:
    default = MISSING if field.default is dataclasses.MISSING else field.default
    factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
    return Field(field.name, False, default, factory)


@per_class
def private(kind: Any) -> dict[str, Field]:
    declared = getattr(kind, "__private_attributes__", {})
    return {name: _of_pydantic(name, info) for name, info in declared.items()}


@per_class
def is_root(kind: Any) -> bool:
    return getattr(kind, "__pydantic_root_model__", False)


def state(record: Any) -> dict[str, Any]:
    """Its fields, private attributes and other attributes by name, but nothing that is cached."""
    kind, own = type(record), getattr(record, "__dict__", {})
    if is_model(kind):
        own = own | (record.__pydantic_private__ or {})
        declared = {name: own[name] for name in fields(kind) if name in own}
    else:
        declared = {name: getattr(record, name) for name in fields(kind) if hasattr(record, name)}
    return declared | {
        name: item
        for name, item in own.items()
        if name not in declared
        and not name.startswith("__")
        and not isinstance(inspect.getattr_static(kind, name, None), cached_property)
    }


def extras(record: Any) -> dict[str, Any]:
    return (record.__pydantic_extra__ or {}) if is_model(type(record)) else {}


def allows_extras(kind: Any) -> bool:
    return is_model(kind) and kind.model_config.get("extra") == "allow"


def unset(record: Any) -> list[str]:
    """The fields and extras that `model_dump(exclude_unset=True)` leaves out."""
    if not is_model(type(record)):
        return []
    names = (*fields(type(record)), *extras(record))
    return [name for name in names if name not in record.__pydantic_fields_set__]


def unset_keys(record: Any) -> list[str]:
    """The same, by their keys in the plain JSON."""
    declared = fields(type(record))
    return [declared[name].alias if name in declared else name for name in unset(record)]


def make(kind: Any, given: dict[str, Any], extra: dict[str, Any], unset: Collection[str]) -> Any:
    """A record with this state. Whatever its class has gained since gets its default."""
    declared, hidden = fields(kind), private(kind)
    values: dict[str, Any] = {}
    for name, field in (declared | hidden).items():
        if name in given:
            values[name] = given[name]
        elif field.factory or field.default is not MISSING:
            values[name] = _default(kind, name, field, values)
        elif name in declared:
            raise Unfit(f"it lacks the field {name!r} of {kind.__name__}. Give that a default")
    values |= given
    record, put = object.__new__(kind), object.__setattr__
    if not is_model(kind):
        for name, item in values.items():
            put(record, name, item)
        return record
    put(record, "__dict__", {name: item for name, item in values.items() if name not in hidden})
    put(record, "__pydantic_fields_set__", {*(given.keys() & declared), *extra} - {*unset})
    if not is_root(kind):
        put(record, "__pydantic_extra__", extra if allows_extras(kind) else None)
    if hidden or not is_root(kind):
        kept = {name: values[name] for name in hidden if name in values}
        put(record, "__pydantic_private__", kept if hidden else None)
    return record


def _default(kind: Any, name: str, field: Field, earlier: dict[str, Any]) -> Any:
    if info := getattr(kind, "__pydantic_fields__", {}).get(name):
        return info.get_default(call_default_factory=True, validated_data=earlier)
    return field.factory() if field.factory else copy.deepcopy(field.default)
