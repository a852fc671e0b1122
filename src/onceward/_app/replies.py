"""Reads what a tool or a hook returned or raised."""

import inspect
from collections.abc import Callable
from typing import Any, Final, Literal, NamedTuple

from .._core.effect.evidence import Reply
from .._core.effect.no_result import NoResult as NoResult
from .._core.effect.no_result import of_error as of_error
from .._core.effect.no_result import of_failure, of_unfinished
from .._core.errors import NotSent, Refused
from .._core.records.identity import shorten
from .values.codec import Codec

ABSENT: Final[Literal[NoResult.ABSENT]] = NoResult.ABSENT
"""From a lookup: the provider has no such effect. From a void: it has none, and never will."""
PENDING: Final[Literal[NoResult.PENDING]] = NoResult.PENDING
"""The provider has accepted the request, and has yet to carry it out."""
PARTIAL: Final[Literal[NoResult.PARTIAL]] = NoResult.PARTIAL
"""Only part of the effect happened, as of a batch. It is completed, or else held."""


class Found(NamedTuple):
    """From a lookup or a void of our own: this is the result, however empty it looks."""

    result: Any


def of_value(hook: str, value: Any, codec: Codec, classify: Callable[[Any], Any] | None) -> Reply:
    if reply := of_unfinished(value):
        return reply
    if hook == "verify":
        if isinstance(value, bool):
            return Reply("gone" if value else "stands")
        return Reply("unknown", f"it returned {shorten(repr(value))}; return True or False")
    if isinstance(value, NoResult):
        if hook == "send" and value is ABSENT:
            return Reply("unknown", f"the tool returned {value!r}, which only a lookup can")
        return Reply(value.value)
    if isinstance(value, Refused | NotSent):
        return of_error(value)
    if hook == "quote":
        return _of_result(value, codec)
    if hook != "send" and _says_nothing(value) and not (value is None and codec.only_none):
        note = f"it returned {value!r}, which could mean either; return the result or ABSENT"
        return Reply("unknown", note)
    if classify and (reply := _classified(value, classify)):
        return reply
    return _of_result(value if hook == "send" else codec.fitted(value), codec)


def of_bare_none(hook: str, function: Callable[..., Any]) -> Reply | None:
    """None can mean "found" only from a hook that has another word for "not found"."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if hook not in ("lookup", "void") or (code and "ABSENT" in code.co_names):
        return None
    return Reply("unknown", "it returned None, which could mean either; return True or ABSENT")


def _of_result(value: Any, codec: Codec) -> Reply:
    return of_failure(codec.packed(value)) or Reply("confirmed", "", *codec.try_store(value))


def _says_nothing(value: Any) -> bool:
    """What a lookup returns by accident when it has found nothing."""
    return value is None or (
        isinstance(value, int | str | bytes | tuple | list | set | dict) and not value
    )


def _classified(value: Any, classify: Callable[[Any], Any]) -> Reply | None:
    try:
        verdict = classify(value)
    except Exception as error:
        return of_error(error)
    if verdict is None:
        return None
    if verdict is PENDING or verdict is PARTIAL:
        return Reply(verdict.value)
    if isinstance(verdict, Refused | NotSent):
        return of_error(verdict)
    return Reply("unknown", f"its classifier returned {shorten(repr(verdict))}")
