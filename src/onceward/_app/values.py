"""Turns arguments and results into JSON values and back, and refuses what would not survive."""

import inspect
import logging
import math
import typing
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic_core import (
    PydanticSerializationError,
    ValidationError,
    from_json,
    to_json,
    to_jsonable_python,
)

from .._core import secrets
from .._core.errors import Invalid
from .._core.identity import canonical, shorten
from .._core.records import Json
from .marks import held_in, is_secret

log = logging.getLogger("onceward")

DEFAULT_MAX_BYTES = 1 << 20
MAX_DEPTH = 64

_DUMP = {"round_trip": True, "by_alias": True, "warnings": False, "polymorphic_serialization": True}


_STARS = "*" * 10
_ASTERISKS = (
    "a secret would be stored as asterisks. Only an argument can be one: annotate the parameter "
    "with its type, or in an adapter's contract name it in secret. Or leave it out with omit="
)


class _Unfit(ValueError):
    """Its message quotes nothing of the value."""


class Codec:
    """For the values of one annotation. `secret` are the marks within it, where "" is all of it."""

    def __init__(
        self,
        what: str,
        annotation: Any,
        max_bytes: int,
        replayed: bool = True,
        secret: Collection[str] = (),
    ) -> None:
        self._secret = [f"value/{mark}" if mark else "value" for mark in secret]
        self._replayed = replayed
        self._what = what
        self._annotation = annotation
        self._plain = annotation in _PLAIN_ANNOTATIONS
        self._max_bytes = max_bytes
        self._types = {dict, list, tuple, float, int, str, bool, type(None)}

    @cached_property
    def _adapter(self) -> Any:
        # Imported late, as pydantic's schemas take most of the time of importing Onceward.
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        config = ConfigDict(
            ser_json_bytes="base64",
            val_json_bytes="base64",
            ser_json_inf_nan="constants",
            arbitrary_types_allowed=True,
        )
        try:
            # Inside a tuple, the config also applies where the annotation is a model or dataclass.
            return TypeAdapter(tuple[self._annotation], config=config)  # type: ignore[name-defined]
        except PydanticUserError:  # such as typing.TypedDict on Python 3.11
            return TypeAdapter(tuple[Any], config=config)

    def store(self, value: Any) -> Json:
        if self._plain and is_plain(value):
            if type(value) is not str or (len(value) < self._max_bytes // 8 and value.isascii()):
                return value  # even if every character is escaped, it fits
            stored = value
        else:
            try:
                _measure(value, self._max_bytes, bool(self._secret))
                (parts,) = self._adapter.dump_python((value,), **_DUMP)
                _measure(parts, self._max_bytes, bool(self._secret))
                (stored,) = from_json(self._adapter.dump_json((value,), **_DUMP))
                if self._secret:
                    stored = self._revealed(value, parts, stored)
                else:
                    stored = _faithful(parts, stored)
            except Exception as error:
                raise self._refusal(error) from (None if self._secret else error)
            self._mind_the_type(value, stored)
        if isinstance(stored, str | list | dict):
            self.limit(stored)
        return stored

    def _revealed(self, value: Any, parts: Any, stored: Json) -> Json:
        """Puts back what pydantic wrote as asterisks, if that is marked and comes back whole."""
        held = list(held_in(value))
        for form in ("base64", "utf8"):  # a model reads bytes as its own config says
            with suppress(UnicodeDecodeError, PydanticSerializationError):
                whole = _faithful(parts, stored, form)
                wanted = secrets.Secrets(secrets.leaves(_plain(held, form)))
                if not wanted.values <= secrets.in_args({"value": whole}, self._secret).values:
                    continue
                again = held_in(self.restore(whole)) if held and self._replayed else held
                if sorted(map(repr, again)) == sorted(map(repr, held)):
                    return whole
        raise _Unfit(
            "a secret in it would not be hidden, or would not come back as it was. Annotate it "
            "with its type, or leave it out with omit="
        )

    def try_store(self, value: Any) -> tuple[Json, str | None]:
        """The stored form, or else why there is none."""
        try:
            return self.store(value), None
        except Invalid as error:
            return None, _why(error.__cause__)

    def limit(self, stored: Json) -> None:
        try:
            if len(stored) > self._max_bytes or len(to_json(stored)) > self._max_bytes:
                raise _Unfit(_too_large(self._max_bytes))
        except ValueError as error:
            raise self._refusal(error) from (None if self._secret else error)

    def _refusal(self, error: Exception) -> Invalid:
        quiet = self._secret and not isinstance(error, _Unfit)
        why = f"it is no JSON value of its type ({type(error).__name__})" if quiet else _why(error)
        return Invalid(f"{self._what} cannot be stored: {why}.")

    def restore(self, stored: Json) -> Any:
        """A new object of the annotated type; the JSON value itself if it is not of that type."""
        if self._plain and is_plain(stored):
            return stored
        try:
            return self.check(stored)
        except Invalid:
            return from_json(to_json(stored))

    def check(self, stored: Json, strict: bool | None = None) -> Any:
        try:
            return self._adapter.validate_json(to_json([stored]), strict=strict)[0]
        except ValueError as error:
            problem, cause = shorten(" ".join(str(error).split()), 300), error
        if self._secret:
            found = cause.errors() if isinstance(cause, ValidationError) else []
            kinds = ", ".join(dict.fromkeys(item["type"] for item in found))
            raise Invalid(f"{self._what} does not fit its annotation: {kinds or 'it is no JSON'}.")
        raise Invalid(f"{self._what} does not fit its annotation: {problem}") from cause

    @property
    def only_none(self) -> bool:
        return self._annotation is type(None)

    def _mind_the_type(self, value: Any, stored: Json) -> None:
        """Says once, at the first call, what would otherwise show only after a crash."""
        if self._replayed and type(value) not in self._types:
            self._types.add(type(value))
            if type(restored := self.restore(stored)) is not type(value):
                log.warning(
                    "%s is a %s, but would be replayed as a %s. Annotate it with its type.",
                    *(self._what, type(value).__name__, type(restored).__name__),
                )

    def revive(self, stored: Json, value: tuple[Any, ...]) -> Any:
        """The original object, if it is at hand and nobody has changed it; else a new one."""
        try:
            if value and canonical(self.store(value[0])) == canonical(stored):
                return value[0]
        except Invalid:
            pass
        return self.restore(stored)


_PLAIN_ANNOTATIONS = (str, int, bool, type(None), Any)


def is_plain(value: Any) -> bool:
    """Whether the value is its own stored form, and cannot be changed."""
    kind = type(value)
    return kind is str or kind is bool or value is None or (kind is int and abs(value) < 1 << 64)


def annotation_of(function: Any, name: str) -> Any:
    """Resolved one by one, since an omitted parameter's type may exist only for type checkers."""
    function = inspect.unwrap(function)
    written = getattr(function, "__annotations__", {}).get(name, Any)
    holder = type("Holder", (), {"__annotations__": {name: written}})
    try:
        return typing.get_type_hints(holder, None, function.__globals__, include_extras=True)[name]
    except (NameError, AttributeError):
        return Any


def _why(error: BaseException | None) -> str:
    return shorten(str(error) or repr(error), 300)


def _too_large(limit: int) -> str:
    return f"it is larger than the limit of {limit:,} bytes"


def _measure(value: Any, max_bytes: int, marked: bool) -> None:
    """Stops at the first excess, so that even a huge or circular value is refused quickly."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes | bytearray):
                size += len(item)
            elif isinstance(item, Mapping | list | tuple | set | frozenset):
                size += len(item)
                if size <= max_bytes:
                    inner += item.values() if isinstance(item, Mapping) else item
            elif isinstance(item, float) and not math.isfinite(item):
                raise _Unfit(f"JSON has no {item}")
            elif isinstance(item, Iterator):
                raise _Unfit("reading an iterator would use it up; pass a list")
            elif hasattr(type(item), "get_secret_value") and not marked:
                raise _Unfit(_ASTERISKS)
            if size > max_bytes:
                raise _Unfit(_too_large(max_bytes))
        if not inner:
            return
        level = inner
    raise _Unfit(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def _plain(value: Any, form: Any) -> Json:
    return to_jsonable_python(value, bytes_mode=form)


def _faithful(parts: Any, stored: Json, form: str | None = None) -> Json:
    """Gives sets one order in every process, and refuses what JSON would merge or round.

    With a `form` for bytes, it writes out secret types.
    """
    if form and is_secret(type(parts)):
        return _plain(parts.get_secret_value(), form)
    if isinstance(parts, int) and isinstance(stored, float) and abs(parts) > 2**53:
        raise ValueError(f"its annotation is float, which cannot hold {parts} exactly")
    if isinstance(parts, set | frozenset) and isinstance(stored, list):
        return sorted(stored, key=canonical)
    if isinstance(parts, dict) and isinstance(stored, dict):
        if len(stored) < len(parts):
            raise _Unfit("two keys of a mapping are the same once written as text")
        if _STARS in stored and _STARS not in parts:
            raise _Unfit(_ASTERISKS)
        if len(stored) == len(parts):
            pairs = zip(parts.values(), stored.items(), strict=True)
            return {name: _faithful(part, item, form) for part, (name, item) in pairs}
    elif isinstance(parts, list | tuple) and isinstance(stored, list) and len(parts) == len(stored):
        return [_faithful(part, item, form) for part, item in zip(parts, stored, strict=True)]
    return stored
