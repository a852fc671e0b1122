"""When two requests are the same, and what things are called."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..effect.contract import Contract
from ..errors import Invalid
from . import notes
from .defaults import Defaults, versions, without
from .notes import MISSING
from .notes import plain as plain
from .spelling import TEXT_SPELLINGS, normal_argument, normal_decimal, respelt
from .spelling import normal_text as normal_text
from .types import Json

LONGEST_ID = 512
MOST_FORMER_KEYS = 64
ERASED = "$onceward:erased"  # in place of a value, of which not even a digest is left

_EFFECT_ID = re.compile(r"([0-9a-f]{32})-\d+u?")
_WORKFLOW_STREAM = re.compile(r"workflow:[^:#]*#([0-9a-f]{32})")
_SPELT_OUT = re.compile(r"workflow:([^:#]*):(.+)", re.DOTALL)
_STAND_IN = "pruned:"
_IS_STAND_IN = re.compile(_STAND_IN + "[0-9a-f]{24}")
_NAME = re.compile(r"[\w.\-/ ]{1,128}")
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Guess(str):
    """A former key that is this one only if the arguments stored under it are the same."""


class Request(NamedTuple):
    """One call of a tool, in its stored form."""

    contract: Contract
    key: str | None
    args: dict[str, Json]
    # What was left to its default, so that a harmless deploy changes no identity: see `defaults`.
    defaulted: Collection[str] = ()
    resource: str | None = None
    approval: str | None = None  # why a person must approve it first
    fixed: Collection[str] = ()  # the arguments that make its key or its resource
    tenant: str | None = None
    former_keys: Sequence[str] = ()  # other texts under which its key may have been stored
    conversation: str | None = None  # of the agent that makes it
    notify: bool = False  # its app wants a notice of a decision on it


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


def key_forms(
    owner: str, values: Sequence[Json], others: Iterable[Sequence[Json]] = ()
) -> tuple[str, tuple[str, ...]]:
    """A key's normal text, and the other texts under which an equal key may have been stored.

    `others` are equal keys that only the values' types reveal, the likeliest first.
    """
    key = key_text(owner, respelt(list(values), normal_text))
    equal = [list(parts) for parts in islice(others, MOST_FORMER_KEYS)] + [list(values)]
    spelt = [respelt(parts, spell) for parts in equal for spell in TEXT_SPELLINGS]
    texts = dict.fromkeys(key_text(owner, parts) for parts in (*equal, *spelt))
    return key, tuple(text for text in texts if text != key)[:MOST_FORMER_KEYS]


def is_derived(key: str | None) -> bool:
    """Whether a call's identity can change with a default: it has no key, or a model in its key."""
    return key is None or '{"' in key or "{}" in key


def given(args: dict[str, Json], defaulted: Collection[str]) -> str:
    """The arguments that identify a call with no key."""
    if not defaulted:
        return canonical(respelt(_with_data(args), normal_argument))
    defaults = Defaults(defaulted)
    return canonical(without(defaults.normal(_with_data(args)), defaults.paths))


def _with_data(args: dict[str, Json]) -> dict[str, Json]:
    return {name: notes.with_data(value) for name, value in args.items()}


def formerly_given(args: dict[str, Json], defaulted: Collection[str]) -> Iterator[str]:
    """Other texts that `given` may have had for this very call, under earlier code.

    Version 0.1.0 wrote the plain JSON as it was spelt, with every field of a model. That text is
    left out if it lacks some of the call's data, since it then stands for other calls too.
    """
    defaults, full = Defaults(defaulted), _with_data(args)
    shown = {name: notes.split(value)[0] for name, value in args.items()}
    parameters = [path for path in defaults.paths if "/" not in path]
    fields = [path for path in defaults.paths if "/" in path]
    trees = []
    if canonical(without(shown, defaults.paths)) == canonical(without(full, defaults.paths)):
        trees += [*versions(without(shown, parameters), fields), *versions(shown, parameters)]
    trees += versions(without(defaults.normal(full), fields), parameters)
    present = given(args, defaulted)
    yield from (text for text in dict.fromkeys(map(canonical, trees)) if text != present)


def stand_in(value: Json) -> str:
    """What a prune leaves of a value: enough to know it again."""
    return _STAND_IN + digest(canonical(notes.with_data(value)))[:24]


def same(first: Json, now: Json) -> bool:
    """`first` is from the ledger, so it may be a stand-in, or lack the notes that `now` has."""
    old, new = _comparable(first, now)
    if canonical(old) == canonical(new):
        return _same_classes(first, now)
    return is_stand_in(first) and first in (ERASED, stand_in(now), stand_in(notes.split(now)[0]))


def is_stand_in(value: Json) -> bool:
    return isinstance(value, str) and (value == ERASED or bool(_IS_STAND_IN.fullmatch(value)))


def _comparable(first: Json, now: Json) -> tuple[Json, Json]:
    """A value with no notes may be from before there were any, so only its JSON is known."""
    (old, old_notes), (new, new_notes) = notes.split(first), notes.split(now)
    return (notes.with_data(first), notes.with_data(now)) if old_notes and new_notes else (old, new)


def _same_classes(first: Json, now: Json) -> bool:
    """Modules are left out, since a script has another name where it is imported."""
    old, new = notes.split(first)[1], notes.split(now)[1]
    pairs = ((notes.kind_of(old[path]), notes.kind_of(new[path])) for path in old.keys() & new)
    return all(
        one.partition(":")[2] == other.partition(":")[2]
        for (kind, one), (other_kind, other) in pairs
        if kind == other_kind == notes.CLASS
    )


def difference(
    first: dict[str, Json],
    now: dict[str, Json],
    defaulted: Collection[str],
    first_defaulted: Collection[str] = (),
) -> str:
    """How two sets of arguments differ, in words; empty if they are the same.

    What both calls left to its default is the same, whatever a deploy has made of that default.
    The words quote only plain JSON, so never an excluded field.
    """
    if first and all(value == ERASED for value in first.values()):
        return ""
    comparison, changes = _Comparison(Defaults(first_defaulted), Defaults(defaulted)), []
    for name in sorted(first.keys() | now.keys()):
        if comparison.same_argument(name, first.get(name, MISSING), now.get(name, MISSING)):
            continue
        old, new = (canonical(plain(a[name])) if name in a else "absent" for a in (first, now))
        if old == new:
            changes.append(f"{name} has another class, excluded field or private attribute")
        else:
            changes.append(f"{name} was {shorten(old)} and is now {shorten(new)}")
    return "; ".join(changes)


class _Comparison(NamedTuple):
    """Compares the arguments of two calls, given what each left to its defaults."""

    first: Defaults
    now: Defaults

    def same_argument(self, name: str, first: Json, now: Json) -> bool:
        if first is MISSING or now is MISSING:
            return self._same(name, first, now)
        if same(first, now):
            return True
        if is_stand_in(first) and first in self._stand_ins(name, now):
            return True
        return self._same(name, *_comparable(first, now)) and _same_classes(first, now)

    def _stand_ins(self, name: str, now: Json) -> Iterator[str]:
        fields = [path for path in self.now.optional if path.startswith(f"{name}/")]
        for value in (notes.split(now)[0], notes.with_data(now)):
            yield from (stand_in(args[name]) for args in versions({name: value}, fields))

    def _same(self, path: str, first: Json, now: Json) -> bool:
        if first is MISSING or now is MISSING:
            return path in (self.now if first is MISSING else self.first).optional
        if path in self.first.unpassed and path in self.now.unpassed:
            return True
        if isinstance(first, dict) and isinstance(now, dict):
            return all(
                self._same(f"{path}/{_step(n)}", first.get(n, MISSING), now.get(n, MISSING))
                for n in first.keys() | now.keys()
            )
        if isinstance(first, list) and isinstance(now, list) and len(first) == len(now):
            pairs = enumerate(zip(first, now, strict=True))
            return all(self._same(f"{path}/{number}", *pair) for number, pair in pairs)
        if path in self.first.decimals or path in self.now.decimals:
            first, now = normal_decimal(first), normal_decimal(now)
        return canonical(respelt(first, normal_argument)) == canonical(
            respelt(now, normal_argument)
        )


def _step(name: str) -> str:
    return name if name.startswith(notes.HIDDEN) else notes.step(name)


def shorten(text: str, most: int = 200) -> str:
    """Text that is short enough for a message, and that UTF-8 and PostgreSQL can hold."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def checked_name(what: str, name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Invalid(
            f"The name of {what} must be 1 to 128 letters, digits, spaces or any of _ . - /, "
            f"not {shorten(repr(name))}."
        )
    return name


def workflow_stream(app: str, workflow_id: str) -> str:
    """It does not show the id, which holds a business key."""
    if not isinstance(workflow_id, str) or not 0 < len(workflow_id) <= LONGEST_ID:
        raise Invalid(
            f"A workflow's id must be text of 1 to {LONGEST_ID} characters, "
            f"not {shorten(repr(workflow_id), 60)}."
        )
    if shorten(workflow_id, LONGEST_ID) != workflow_id:
        raise Invalid(f"The workflow id {workflow_id!r} holds a NUL or a lone surrogate.")
    return f"workflow:{app}#{id_digest(workflow_id)}"


def id_digest(workflow_id: str) -> str:
    """The name of its stream stands for an id that cannot be read, or that was erased."""
    is_stream = _WORKFLOW_STREAM.fullmatch(workflow_id)
    return is_stream[1] if is_stream else digest(workflow_id)


def is_nameless(workflow_id: str) -> bool:
    return bool(_WORKFLOW_STREAM.fullmatch(workflow_id))


def spelt_out(app: str, workflow_id: str) -> str:
    """A workflow's full name, as a waiter has it. The first release named its stream so."""
    return f"workflow:{app}:{workflow_id}"


def stream_called(name: str) -> str:
    """The stream of a workflow whose name is spelt out. Any other name is its stream's."""
    found = _SPELT_OUT.fullmatch(name)
    return f"workflow:{found[1]}#{id_digest(found[2])}" if found else name


def tag(tenant: str | None) -> str:
    """What stands for a tenant in the tables that are not encrypted."""
    return digest("tenant", tenant)[:16] if tenant else ""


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
