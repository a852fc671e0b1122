"""Turns arguments and results into stored JSON and back, and refuses what would not survive."""

import inspect
import typing
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic_core import PydanticSerializationError, ValidationError, from_json, to_json

from ..._core.errors import Held, Invalid
from ..._core.records import notes
from ..._core.records.identity import canonical, shorten
from ..._core.records.notes import MISSING
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..declare.secret_marks import held_in
from .exact import sdk, shapes
from .exact.classes import Classes
from .exact.describe import describe
from .exact.errors import Unfit
from .exact.rebuild import rebuild
from .plain_json import MAX_DEPTH as MAX_DEPTH
from .plain_json import faithful, jsonable, measure, too_large

DEFAULT_MAX_BYTES = 1 << 20
_WITH_NOTES = 8  # times `max_bytes`: a note on a small field is longer than the field

_DUMP = {"round_trip": True, "by_alias": True, "warnings": False, "polymorphic_serialization": True}


class Codec:
    """For the values of one annotation. `secret` are the marks within it, where "" is all of it.

    A value is stored as the plain JSON that pydantic writes, with notes if reading that JSON by
    the annotation would give anything else. One that is not `replayed` is only that JSON.
    """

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

    def json_schema(self, generator: Any) -> Json:
        """That of a tuple whose only item is the value."""
        return self._adapter.json_schema(schema_generator=generator)

    @cached_property
    def _classes(self) -> Classes:
        return Classes(self._annotation)

    def store(self, value: Any) -> Json:
        """Raises `Invalid` unless `restore` gives back an equal value of the same types."""
        if self._is_own_form(value):
            if type(value) is str and not (len(value) < self._max_bytes // 8 and value.isascii()):
                self.limit(value)  # a shorter one fits even if every character is escaped
            return value
        try:
            view = self._view(value)
            self._require_room(view)
            return self._with_notes(value, view) if self._replayed else view
        except Held:
            raise
        except Exception as error:
            shapes.touch(value)  # pydantic may have swallowed a placeholder's `Held`
            raise self._refusal(error) from (None if self._secret else error)

    def _is_own_form(self, value: Any) -> bool:
        return self._plain and is_plain(value)

    def _view(self, value: Any) -> Json:
        """The plain JSON: pydantic's, or else our own, as for the objects of an SDK."""
        marked = bool(self._secret)
        measure(value, self._max_bytes, marked)
        try:
            (parts,) = self._adapter.dump_python((value,), **_DUMP)
            measure(parts, self._max_bytes, marked)
            (view,) = from_json(self._adapter.dump_json((value,), **_DUMP))
            return self._revealed(value, parts, view) if marked else faithful(parts, view)
        except (Unfit, Held):
            raise
        except Exception:
            if not self._replayed:
                raise
        view = shapes.view_of(value)
        measure(view, self._max_bytes, marked)
        return from_json(to_json(view))

    def _revealed(self, value: Any, parts: Any, view: Json) -> Json:
        """Puts back what pydantic wrote as asterisks, if that is marked and comes back whole."""
        held = list(held_in(value))
        for form in ("base64", "utf8"):  # a model reads bytes as its own config says
            with suppress(UnicodeDecodeError, PydanticSerializationError):
                whole = faithful(parts, view, form)
                wanted = secrets.Secrets(secrets.leaves(jsonable(held, form)))
                if not wanted.values <= secrets.in_args({"value": whole}, self._secret).values:
                    continue
                again = held_in(self.fitted(whole)) if held and self._replayed else held
                if sorted(map(repr, again)) == sorted(map(repr, held)):
                    return whole
        raise Unfit(_SECRET_LOST)

    def _with_notes(self, value: Any, view: Json) -> Json:
        """Adds what the plain JSON lacks, and proves that by reading the value back."""
        try:
            base = self._validate(view)
        except Invalid:
            base = MISSING
        opened = view if base is MISSING and self._may_disagree(view) else base
        if shapes.is_given_by(value, opened) and not _looks_noted(view):
            return view
        found = describe(value, view, base, self._classes)
        if base is MISSING:
            found[""][notes.UNCHECKED] = True
        stored = from_json(to_json(notes.attached(view, found)))
        self._require_room(stored, _WITH_NOTES)
        hidden = [secrets.in_args({"value": form}, self._secret).values for form in (view, stored)]
        if not hidden[0] <= hidden[1]:
            raise Unfit(_SECRET_LOST)
        if not shapes.alike(value, self.restore(stored)):
            raise Unfit(
                f"this {type(value).__name__} would not come back as it is. Pass its data in a "
                "dict, a dataclass or a model"
            )
        return stored

    def try_store(self, value: Any) -> tuple[Json, str | None]:
        """The stored form, or else why there is none."""
        try:
            return self.store(value), None
        except Invalid as error:
            return None, str(error).removeprefix(f"{self._what} cannot be stored: ").rstrip(".")

    def store_correction(self, value: Any, view: Json) -> Json:
        """Stores what a person gave, whose plain JSON is `view`, if it fits the annotation.

        JSON that they typed gets no notes, so that those of the corrected value can carry over.
        """
        checked = self._validate(view, strict=True)
        self.require_known_fields(view, checked)
        if shapes.is_json(value):
            stored, noted = notes.split(self.store(checked))
            return view if noted and not self._secret else stored
        is_typed = type(value) is type(checked) and not isinstance(value, dict | list)
        return self.store(value if is_typed or shapes.alike(checked, view) else checked)

    def require_known_fields(self, view: Json, checked: Any) -> None:
        """A model ignores a field that is misspelt, and would go out without what was meant."""
        if isinstance(view, dict | list) and not shapes.is_json(checked):
            stored = self.store(checked)
            if _has_more(view, notes.plain(stored)):
                self._validate(view, extra="forbid")

    def packed(self, value: Any) -> Any:
        """What of a returned value is stored. An adapter unwraps its framework's replies here."""
        return value

    def limit(self, stored: Json) -> None:
        """Refuses a stored value, or a mapping of them, whose plain JSON is too large."""
        try:
            try:
                self._require_room(stored)
            except Unfit:
                self._require_room(notes.plain(stored))
                self._require_room(stored, _WITH_NOTES)
        except ValueError as error:
            raise self._refusal(error) from (None if self._secret else error)

    def _require_room(self, stored: Json, times: int = 1) -> None:
        most = self._max_bytes * times
        if isinstance(stored, str | list | dict) and (
            len(stored) > most or len(to_json(stored)) > most
        ):
            raise Unfit(too_large(self._max_bytes))

    def _refusal(self, error: Exception) -> Invalid:
        return Invalid(f"{self._what} cannot be stored: {self._why(error)}.")

    def _why(self, error: Exception) -> str:
        if self._secret and not isinstance(error, Unfit):
            return f"it is no JSON value of its type ({type(error).__name__})"
        return shorten(str(error) or repr(error), 300)

    def restore(self, stored: Json) -> Any:
        """A new object like the one that was stored. Raises `Invalid` if the code has none."""
        if self._is_own_form(stored):
            return stored
        view, found = notes.split(stored) if self._replayed else (stored, {})
        if found:
            base = MISSING if notes.UNCHECKED in found[""] else self._validate(view)
            return self._rebuilt(view, found, base)
        try:
            return self._validate(view)
        except Invalid:
            if not self._may_disagree(view):
                raise
        return from_json(to_json(view))

    def _may_disagree(self, view: Json) -> bool:
        """Whether JSON that does not fit is the value itself, and no object that was taken apart.

        Python does not enforce annotations, so a function annotated `-> str` may return a dict.
        """
        if isinstance(view, dict | list):
            return not self._classes.has_conversions
        return view is None or not self._classes.has_records

    def _rebuilt(self, view: Json, found: notes.Notes, base: Any) -> Any:
        try:
            return rebuild(from_json(to_json(view)), found, base, self._classes)
        except Exception as error:
            problem = Invalid(f"{self._what} cannot be read back: {self._why(error)}.")
            raise problem from (None if self._secret else error)

    def check(self, stored: Json, strict: bool | None = None) -> Any:
        """The value of the annotated type that this JSON stands for, or else `Invalid`."""
        view, found = notes.split(stored)
        base = self._validate(view, strict)
        return self._rebuilt(view, found, base) if found else base

    def fitted(self, value: Any) -> Any:
        """Plain JSON as the annotated type, if it fits. Anything else is left as it is."""
        if not self._is_own_form(value) and shapes.is_json(value):
            with suppress(Invalid):
                return self._validate(value)
        return value

    def _validate(self, view: Json, strict: bool | None = None, extra: str | None = None) -> Any:
        try:
            if (made := sdk.of_annotation(self._annotation, view)) is not None:
                return made
            return self._adapter.validate_json(to_json([view]), strict=strict, extra=extra)[0]
        except Exception as error:  # a validator may raise anything at data that it has changed
            problem, cause = shorten(_problems(error), 300), error
        if self._secret:
            found = cause.errors() if isinstance(cause, ValidationError) else []
            kinds = ", ".join(dict.fromkeys(item["type"] for item in found))
            raise Invalid(f"{self._what} does not fit its annotation: {kinds or 'it is no JSON'}.")
        raise Invalid(f"{self._what} does not fit its annotation: {problem}") from cause

    @property
    def only_none(self) -> bool:
        return self._annotation is type(None)

    def revive(self, stored: Json, value: tuple[Any, ...]) -> Any:
        """The original object, if it is at hand and nobody has changed it; else a new one."""
        with suppress(Invalid):
            if value:
                now = self.store(value[0])
                known = now if notes.split(stored)[1] else notes.split(now)[0]
                if canonical(known) == canonical(stored):
                    return value[0]
        return self.restore(stored)


_SECRET_LOST = (
    "a secret in it would not be hidden, or would not come back as it was. Annotate it with its "
    "type, or leave it out with omit="
)
_PLAIN_ANNOTATIONS = (str, int, bool, type(None), Any)


def _has_more(given: Json, kept: Json) -> bool:
    if isinstance(given, dict) and isinstance(kept, dict):
        return any(name not in kept or _has_more(item, kept[name]) for name, item in given.items())
    both_lists = isinstance(given, list) and isinstance(kept, list)
    return both_lists and any(map(_has_more, given, kept))


def _problems(error: Exception) -> str:
    """Each with its place in the value, which is validated as the only item of a tuple."""
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())
    found = ((".".join(map(str, item["loc"][1:])), item["msg"]) for item in error.errors())
    problems = "; ".join(f"{place}: {what}" if place else what for place, what in found)
    return f"{problems} (for {error.title.removeprefix('tuple[').removesuffix(']')})."


def _looks_noted(view: Json) -> bool:
    """JSON of the user's that looks as if it had notes gets real ones, so it is never misread."""
    return notes.TAG.encode() in to_json(view) and notes.plain(view) != view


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
