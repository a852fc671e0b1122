"""The gateway's own tools. None of them approves or resolves anything."""

from ...._core.dedup.open_blocks import WORKFLOW
from ...._core.effect.state import Effect
from ...._core.errors import Invalid
from ...._core.records.identity import shorten
from ...._core.records.types import Json
from ...._runtime.session import Status
from ...._runtime.session.gateway import Report
from . import words

STATUS, REPEAT = "onceward_status", "onceward_repeat"
BEGIN, COMMIT, ABORT = "onceward_begin", "onceward_commit", "onceward_abort"


def _tool(name: str, does: str, needs: dict[str, str], may_take: dict[str, str]) -> Json:
    takes = {arg: {"type": "string", "description": it} for arg, it in (needs | may_take).items()}
    schema = {"type": "object", "properties": takes, "additionalProperties": False}
    schema |= {"required": list(needs)} if needs else {}
    hints = {"readOnlyHint": name == STATUS}
    return {"name": name, "description": does, "inputSchema": schema, "annotations": hints}


def definitions(workflows: bool) -> dict[str, Json]:
    which = {"workflow": "The id from onceward_begin."}
    tools = [
        _tool(
            STATUS,
            "Says how a held write or a workflow stands. With no id, lists your writes that have "
            "no outcome yet, and your latest.",
            {},
            {"id": "An effect id or a workflow id."},
        ),
        _tool(
            REPEAT,
            "Sends an earlier write once more, on purpose, with the same arguments. Use it only if "
            "you want the effect twice, or have found that a write which gave an error did not "
            "happen.",
            {"effect_id": "The id from the result that turned your call back."},
            {WORKFLOW: which["workflow"]} if workflows else {},
        ),
        _tool(
            BEGIN,
            "Begins a workflow: writes that are kept or undone together. Pass the id that it gives "
            f"as {WORKFLOW} to each of them, and end with {COMMIT} or {ABORT}. A workflow that is "
            "left open is undone.",
            {},
            {},
        ),
        _tool(COMMIT, "Keeps a workflow's writes, and sends those that were staged.", which, {}),
        _tool(ABORT, "Undoes a workflow's writes, and names any that still stand.", which, {}),
    ]
    return {tool["name"]: tool for tool in tools[: None if workflows else 2]}


def checked(definition: Json, arguments: dict[str, Json]) -> dict[str, str]:
    name, schema = definition["name"], definition["inputSchema"]
    given = {arg: value for arg, value in arguments.items() if value is not None}
    for arg, value in given.items():
        if arg not in schema["properties"]:
            raise Invalid(f"{name} takes no argument {shorten(arg, 80)!r}.")
        if not isinstance(value, str):
            raise Invalid(f"The argument {arg} of {name} must be text.")
    if missing := [arg for arg in schema.get("required", ()) if arg not in given]:
        raise Invalid(f"{name} needs the argument {missing[0]}.")
    return given


def begun(id: str) -> Json:
    text = f'The workflow {id} is open. Give "{WORKFLOW}": "{id}" with each of its calls.'
    return words.said(text, "open", error=False) | {"structuredContent": {"workflow": id}}


def ended(found: Report, aborts: bool) -> Json:
    (status,) = found.statuses
    reply = report(found, error=status.state != ("aborted" if aborts else "committed"))
    if status.state != "held":
        return reply
    then = "be undone" if status.cause else "commit"
    return words.noted(reply, {}, f"It will {then} once the hold is resolved.")


def report(found: Report, error: bool = False) -> Json:
    statuses, effects, open_ones = found
    lines = [line for status in statuses for line in _of_status(status)]
    lines += [_of_effect(effect) for effect in effects]
    lines += [f"The workflow {id} is open." for id in open_ones]
    state = statuses[0].state if len(statuses) == 1 else "several" if statuses else "none"
    text = "\n".join(lines) or "None of your writes is without an outcome."
    residue = [item.effect_id for status in statuses for item in status.residue]
    listed = [{"effect_id": effect.id, "state": effect.state} for effect in effects]
    data = {"state": state, "effects": listed, "residue": residue}
    return words.said(text, state, error=error) | {"structuredContent": data}


def _of_status(status: Status) -> list[str]:
    lines = []
    if status.id not in status.effect_ids:
        state = "aborted, but left residue" if status.state == "residue" else status.state
        why = f" ({status.cause})" if status.cause else ""
        lines.append(f"The workflow {status.id} is {state}{why}.")
    lines += [f"Held, so do not repeat it: {hold.reason} {hold.action}" for hold in status.holds]
    lines += [f"This may still stand, so tell the user: {item}" for item in status.residue]
    return lines + [f"Undone, but perhaps seen: {item}" for item in status.exposed]


def _of_effect(effect: Effect) -> str:
    told = f"{effect.contract.tool.partition('@')[0]} (effect {effect.id}) is {effect.state}"
    reply = words.reply_of(effect) if effect.state != "undone" else None
    return f"{told}: {words.quoted(effect, reply, 1000)}" if reply else f"{told}."
