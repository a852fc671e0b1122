"""Where a tool's hints and contracts are malformed, or contradict each other."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..._contracts.choice import Choice
from ..._contracts.files import published
from ..._contracts.format import ToolContract
from ..._contracts.hints import NAMES
from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .hints import Hints

_WRITES = {
    *("add", "append", "cancel", "charge", "create", "delete", "deploy", "drop", "edit", "insert"),
    *("merge", "move", "pay", "publish", "push", "refund", "remove", "rename", "send", "set"),
    *("transfer", "update", "upload", "write"),
}


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    fault: bool = True  # else a warning


def findings(definition: Json, hints: Hints, choice: Choice) -> Iterator[Finding]:
    yield from _malformed(definition, hints)
    if hints.clash:
        yield Finding("contradiction", "readOnlyHint and destructiveHint are both true")
    if choice.source == "hint" and (verb := _first_word(definition["name"])) in _WRITES:
        yield Finding("suspect", f"readOnlyHint is true, but its name starts with {verb}", False)
    if choice.misfit:
        yield Finding("misfit", choice.misfit)
    elif choice.source in ("file", "server"):
        # The user's file is there to correct the server, so only the server can contradict itself.
        for message in _against_hints(choice.contract, hints):
            yield Finding("contradiction", message, fault=choice.source == "server")
    if choice.source == "file" and (changed := _against_published(choice.contract, definition)):
        yield Finding("override", changed, False)
    for name, verdict in choice.contract.probed.items():
        if verdict == "refuted":
            yield Finding("refuted", f"a probe has refuted {name}, so it does not count", False)


def _malformed(definition: Json, hints: Hints) -> Iterator[Finding]:
    annotations = definition.get("annotations")
    if isinstance(annotations, dict):
        for name, state in hints.named.items():
            if state == "malformed":
                yield Finding("malformed", f"{name} is {_shown(annotations[name])}, not a boolean")
        meant = {_stem(name): name for name in NAMES}
        for name in annotations:
            if name not in NAMES and (hint := meant.get(_stem(name))):
                message = f"clients ignore {_shown(name)}: the hint is spelt {hint}"
                yield Finding("malformed", message, fault=hint not in annotations)
    elif annotations is not None:
        yield Finding("malformed", f"annotations is {_shown(annotations)}, not an object")
    for name, state in hints.named.items():
        if name in definition and state == "omitted":
            yield Finding("malformed", f"clients ignore {name} outside annotations")
    if not isinstance(definition.get("inputSchema"), dict):
        yield Finding("malformed", "it has no inputSchema, so its pin says nothing of its input")


def _against_hints(contract: ToolContract, hints: Hints) -> Iterator[str]:
    if contract.read_only and hints.read_only == "false":
        yield "its contract is read_only, but readOnlyHint is false"
    elif contract.read_only and hints.destructive == "true" and not hints.clash:
        yield "its contract is read_only, but destructiveHint is true"
    if not contract.read_only and hints.read_only == "true" and not hints.clash:
        yield "readOnlyHint is true, but its contract is that of a write"
    if contract.idempotent and not contract.read_only and hints.idempotent == "false":
        yield "its contract is idempotent, but idempotentHint is false"


def _against_published(written: ToolContract, definition: Json) -> str | None:
    try:
        own = published(definition)
    except Invalid:
        return "the file overrides a contract that the tool publishes, and that cannot be read"
    if own is None:
        return None
    theirs = vars(own.trusted())
    differing = [
        name
        for name, value in vars(written).items()
        if name not in ("note", "pin", "probed") and value != theirs[name]
    ]
    if not differing:
        return None
    return f"the file overrides the contract that the tool publishes, in {', '.join(differing)}"


def _first_word(name: str) -> str:
    word = re.match(r"[A-Z]?[a-z]+|[A-Z]*", name)
    return word[0].lower() if word else ""


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower().removesuffix("hint")


def _shown(value: Json) -> str:
    return shorten(json.dumps(value), 60)
