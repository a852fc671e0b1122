"""When two requests are the same, and what things are called."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .contract import Contract
from .errors import Invalid
from .records import Json

LONGEST_ID = 512

_EFFECT_ID = re.compile(r"([0-9a-f]{32})-\d+u?")
_NAME = re.compile(r"[\w.\-/ ]{1,128}")
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Request(NamedTuple):
    """One call of a tool, in its stored form."""

    contract: Contract
    key: str | None
    args: dict[str, Json]
    # Arguments left at their defaults, so that adding a parameter changes no earlier identity.
    defaulted: Collection[str] = ()
    resource: str | None = None
    approval: str | None = None  # why a person must approve it first
    fixed: Collection[str] = ()  # the arguments that make its key or its resource
    tenant: str | None = None
    former_keys: Sequence[str] = ()  # other texts under which its key may have been stored


def canonical(value: Json) -> str:
    """One text per value: the order of keys does not count, and 900.0 is 900."""
    return _encode(_whole(value))


def _whole(value: Json) -> Json:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, dict):
        return {name: _whole(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return value


def digest(*parts: str) -> str:
    """128 bits that stand for these parts. Only the last part may contain a NUL."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def key_text(owner: str, values: Sequence[Json]) -> str:
    """A business key as text. The number 7 and the text "7" are one key."""
    if len(values) == 1 and type(values[0]) is str and values[0]:
        return values[0]
    if all(value is None or value == "" for value in values):
        raise Invalid(f"The key of {owner} is empty, so it would stand for every call alike.")
    texts = [value if isinstance(value, str) else canonical(value) for value in values]
    if len(texts) == 1:
        return texts[0]
    return ":".join(text.replace("%", "%25").replace(":", "%3A") for text in texts)


def given(args: dict[str, Json], defaulted: Collection[str]) -> str:
    """The arguments that identify a call with no key."""
    return canonical({name: value for name, value in args.items() if name not in defaulted})


def formerly_given(args: dict[str, Json], defaulted: Collection[str]) -> Iterator[str]:
    """Other texts that `given` may have had for this very call, under earlier code."""
    yield canonical(args)


def stand_in(value: Json) -> str:
    """What a prune leaves of a value: enough to know it again."""
    return "pruned:" + digest(canonical(value))[:24]


def same(first: Json, now: Json) -> bool:
    """`first` is from the ledger, so it may be a stand-in."""
    return canonical(first) == canonical(now) or first == stand_in(now)


def difference(
    first: dict[str, Json],
    now: dict[str, Json],
    defaulted: Collection[str],
    first_defaulted: Collection[str] = (),
) -> str:
    """How two sets of arguments differ, in words; empty if they are the same.

    What both calls left to its default is the same, whatever a deploy has made of that default.
    """
    changes = []
    for name in sorted(first.keys() | now.keys()):
        if (name in first_defaulted or name not in first) and (
            name in defaulted or name not in now
        ):
            continue
        old, new = (canonical(a[name]) if name in a else "absent" for a in (first, now))
        if old != new and not (name in first and name in now and same(first[name], now[name])):
            changes.append(f"{name} was {shorten(old)} and is now {shorten(new)}")
    return "; ".join(changes)


def shorten(text: str, most: int = 200) -> str:
    """Text that is short enough for a message, and that UTF-8 and PostgreSQL can hold."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def checked_name(what: str, name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Invalid(
            f"The name of {what} must be 1 to 128 letters, digits, spaces or any of _ . - /, "
            f"not {shorten(repr(name))}."
        )
    return name


def workflow_stream(app: str, workflow_id: str) -> str:
    if not isinstance(workflow_id, str) or not 0 < len(workflow_id) <= LONGEST_ID:
        raise Invalid(
            f"A workflow's id must be text of 1 to {LONGEST_ID} characters, "
            f"not {shorten(repr(workflow_id), 60)}."
        )
    if shorten(workflow_id, LONGEST_ID) != workflow_id:
        raise Invalid(f"The workflow id {workflow_id!r} holds a NUL or a lone surrogate.")
    return f"workflow:{app}:{workflow_id}"


def is_workflow(stream: str) -> bool:
    return stream.startswith("workflow:")


def resource_stream(app: str, resource: str) -> str:
    return "resource:" + digest(app, resource)


def is_resource(stream: str) -> bool:
    return stream.startswith("resource:")


def effect_stream(effect_id: str) -> str:
    """All generations of a key, and their undos, share one stream."""
    return "effect:" + effect_id[:32]


def effect_id_in(text: str) -> str | None:
    """The effect id that `text` names, as we show it or as a provider saw it; else None."""
    candidate = re.sub(r"-r\d+$", "", text.strip().lower())
    return candidate if _EFFECT_ID.fullmatch(candidate) else None


def sent_id(effect_id: str, round: int) -> str:
    """The id that the provider sees. Once an id is spent, the next round has another."""
    return f"{effect_id}-r{round}" if round else effect_id
