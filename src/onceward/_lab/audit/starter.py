"""A contract file to start from. Using it as it is changes no verdict."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ..._contracts.files import published, validated
from ..._contracts.format import ContractFile, ToolContract
from ..._core.dedup.retry_report import RETRIES
from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .verdicts import Audited, Report

_ABOUT = "Each pin ties a contract to its tool's schemas. Add only what you know to be true."
_COPIED = "A copy of the contract that the tool publishes. Delete this entry to follow the server."
_READ = (
    "Its readOnlyHint says that it changes nothing, so every retry is sent. If that is wrong, "
    "delete read_only. "
    "To track what it reads, name a resource."
)
_WRITE = (
    "Nothing is promised, so an unanswered call is held. With no key, a retry can be sent again, "
    "as {when}. Fill in what is true: key (the arguments that make one operation), dedupes_for or "
    "a lookup with settles_in, undo, resource, visible."
)
_BY_KIND = {
    "harmless": " Its hint or its name makes it harmless to repeat: set idempotent to true or "
    "false once you have checked that.",
    "closed-world": " Its openWorldHint is what lets the retry of an error pass.",
}
_CLASH = " Its hints call it both read-only and destructive."


def write(path: Path, report: Report, written: Mapping[str, ToolContract]) -> list[str]:
    """Gives a sentence for each tool that is left out."""
    entries: dict[str, Json] = {}
    left_out = []
    times = Counter(tool.name for tool in report.tools)
    for tool in report.tools:
        try:
            if times[tool.name] > 1:
                raise Invalid("It is listed more than once.")
            entry = {tool.name: _entry(tool, written.get(tool.name))}
            validated(ContractFile, {"format": 1, "tools": entry}, "Its entry")
        except Invalid as error:
            left_out.append(f"{shorten(tool.name)} is left out. {shorten(str(error), 300)}")
        else:
            entries |= entry
    left_out = list(dict.fromkeys(left_out))
    document = {"format": 1, "note": " ".join([_ABOUT, *left_out]), "tools": entries}
    try:
        with path.open("x", encoding="ascii") as file:
            file.write(json.dumps(document, indent=2) + "\n")
    except FileExistsError:
        raise Invalid(f"{path} exists, and is left as it is. Name a new file.") from None
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}.") from None
    return left_out


def _entry(tool: Audited, written: ToolContract | None) -> Json:
    if tool.choice.source == "shipped":
        return tool.choice.contract.model_dump(mode="json", exclude_unset=True)
    if known := written or published(tool.definition):
        entry = known.model_dump(mode="json", exclude_unset=True)
        if not written:
            entry["note"] = f"{_COPIED} {known.note or ''}".strip()
        # A pin that it has is kept, or the copy would hide that the tool has changed.
        return {"pin": tool.pin} | entry
    if tool.read_only:
        return {"note": _READ, "pin": tool.pin, "read_only": True}
    note = _WRITE.format(when=RETRIES[tool.exposure.sent[0]].when)
    note += _BY_KIND.get(tool.exposure.kind, "") + _CLASH * tool.hints.clash
    return {"note": note, "pin": tool.pin}
