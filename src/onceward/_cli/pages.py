"""Workflows, effects and holds as text."""

import json
from typing import Any

from .._core.events import COMPLETES, RECORDS, in_records
from .._core.workflow.workspace import without_diff
from . import terminal
from .documents import Document
from .terminal import prose, say

LONGEST_VALUE = 2000
MOST_WAITS = 20  # and as many signals
MOST_PARTIES = 5  # of a resource's holders, of its queue, and of an effect's workflows

_PROOFS = {
    "absent": "a lookup proved it absent",
    "void": "it was voided",
    "denied": "a person said that it did not happen",
    "stored": "the provider has a refusal on record",
    "found": "it turned out to have happened",
}
_IN_DIFF = {"+": "green", "-": "red", "=": "bold", "@": "dim"}
_TOLD = ("listed", "queued", "waits", "woke", "unwaited")
_VERIFIED = {True: "what it undoes is gone", False: "what it undoes still stands"}


def account(found: Document) -> None:
    say((f"{found['kind']} {found['id']}", "bold"))
    _field("app", found["app"])
    say((_label("state"), "dim"), terminal.state(found["state"]))
    if found["kind"] == "workflow":
        _field("arguments", _value(found["args"]))
        _field("result", _value(found["result"]))
        _field("cause", found["cause"])
        _field("version", str(found["version"]) if (found["version"] or 1) > 1 else None)
        _field("schedule", found["schedule"])
        _field("requires", ", ".join(found["require"]))
        _field("part of", found["part_of"])
        pruned(found["pruned"])
    _waits(found)
    retried = any(run["run"] > 1 for run in found["runs"])
    left_by = {item["effect_id"]: run["run"] for run in found["runs"] for item in run["residue"]}
    for item in found["residue"]:
        whose = f" (of run {left_by[item['effect_id']]})" if retried else ""
        _field("residue", f"{item['tool']} {item['effect_id']}{whose}: {item['reason']}")
    for item in found["exposed"]:
        seen = f"undone, but visible for up to {item['seconds']:,} seconds"
        if count := len(item["reactions"]):
            seen += f", with {terminal.count(count, 'reaction')}"
        note("exposed", f"{item['tool']} {item['effect_id']}: {seen}")
    for item in found["depends_on"]:
        _field("depends on", item["workflow_id"])
        note("", f"since {item['how']}")
    for item in found["resources"]:
        _resource(item)
    if found["runs"] and not retried:
        events(found["runs"][0]["events"])
    if found["faults"]:
        say()
        say(("Some records cannot be trusted. Only those before them are shown.", "bold red"))
        for fault in found["faults"]:
            say(f"  {fault}")
    if retried:
        _runs(found["runs"])
    elif found["parts"]:
        say()
        say(("parts", "bold"))
        _parts(found["parts"])
    for effect in found["effects"]:
        shared = found["kind"] == "effect" or len(effect["workflow_ids"]) > 1
        _effect(effect, workflows=shared, runs=retried)
    _unsent(found)
    _flow(found.get("flow"))
    for item in found["holds"]:
        say()
        hold(item)


def _waits(found: Document) -> None:
    if found["state"] == "unstarted":
        note("", "No workflow with this id has begun. Its signals are kept until one does.")
    for wait in found["waits"][:MOST_WAITS]:
        _field("waits for", _seen(wait["text"], wait["effect_id"]))
    _more(found["waits"])
    for signal in found["signals"][:MOST_WAITS]:
        to = f" for {signal['to']}" if signal["to"] not in (None, found["id"]) else ""
        sent = f"from {signal['by']}{to} at {terminal.when(signal['sent'])}"
        _field("not taken", f"the signal {signal['name']}, {sent}")
        _field("", _value(signal["payload"]))
    _more(found["signals"])


def _more(items: list[Document]) -> None:
    if more := len(items[MOST_WAITS:]):
        _field("", f"and {more:,} more, which --json lists")


def _unsent(found: Document) -> None:
    """The effects that no record which can be trusted shows to have been sent."""
    for id in found["unread"]:
        say()
        say((id, "bold"), "  ", terminal.state("unknown"))
        note("", "None of its records can be trusted, and it may have happened.")
    for staged in found["staged"]:
        say()
        if known := staged["state"] == "staged":
            say((staged["tool"], "bold"), "  staged, and not sent")
        else:
            say((staged["tool"], "bold"), "  ", terminal.state(staged["state"]))
            note("", "It was staged before the bad record, and may have been sent since.")
        _field("key", staged["key"])
        _field("arguments", _value(without_diff(staged["tool"], staged["args"])))
        _field("part", staged["part"])
        _field("resource", staged["resource"])
        if known and (why := staged["approval"]):
            note("approval", f"will be asked for at the commit: {why}")


def _flow(flow: Document | None) -> None:
    if not flow:
        return
    for item in flow["carried"]:
        say()
        say((item["tool"], "bold"), f"  carries what came from {', '.join(item['from'])}")
    for item in flow["diffs"]:
        say()
        say((f"changes to {item['folder']}", "bold"))
        diff(item["diff"])


def diff(text: str) -> None:
    for line in text.removesuffix("\n").split("\n") if text else ():
        say((line.expandtabs(4), _IN_DIFF.get(line[:1], "")))


def hold(item: Document) -> None:
    subject = " ".join(filter(None, (item["tool"], item["effect_id"])))
    say((f"held ({item['kind']})", "bold yellow"), subject and f"  {subject}")
    for workflow_id in item["workflow_ids"]:
        _field("workflow", workflow_id)
    if item["conversation"]:
        note("in", f"the conversation {item['conversation']}")
    _field("since", terminal.when(item["since"]))
    note("why", item["reason"])
    note("next", item["action"])
    for line in item["traceback"].splitlines():
        say(f"    {line}")


def note(name: str, text: str) -> None:
    prose(text, _label(name))


def events(found: list[Document], every: bool = False) -> None:
    """Unless `every` one is wanted, those that no other field tells, such as people's."""
    for event in found:
        if every or event["by"] or event["record"] in _TOLD:
            told = _seen(event["text"], event["note"])
            note(event["record"], f"{terminal.when(event['at'])} {told}")


def _runs(runs: list[Document]) -> None:
    if pruned_runs := runs[0]["run"] - 1:
        _field("not shown", f"{terminal.count(pruned_runs, 'earlier run')} in an archive")
    for run in runs:
        say()
        say((f"run {run['run']}", "bold"), "  ", terminal.state(run["state"]))
        _field("begun", terminal.when(run["begun"]))
        if run is not runs[-1]:
            _field("arguments", _value(run["args"]))
            _field("cause", run["cause"])
            _field("part of", run["part_of"])
        events(run["events"])
        _parts(run["parts"], "part ")


def _parts(parts: list[Document], word: str = "") -> None:
    for part in parts:
        what = " ".join(filter(None, (part["kind"], part["workflow_id"])))
        _field(word + part["part"], f"{what}: {_seen(part['state'], part['cause'])}")


def _resource(item: Document) -> None:
    if item["held_by"] is None:
        return _field("resource", f"{item['name']} (it is unknown who has it)")
    _field("resource", item["name"] + ("" if item["held_by"] else " (free)"))
    for words, parties in (("held by", item["held_by"]), ("awaited by", item["waiting"])):
        for party in parties[:MOST_PARTIES]:
            _field("", f"{words} {party}")
        if len(parties) > MOST_PARTIES:
            _field("", f"{words} {len(parties) - MOST_PARTIES:,} more")


def _approval(approval: Document, trusted: bool) -> None:
    if by := approval["by"]:
        expires, tense = approval["expires"], "expired" if approval["waiting"] else "valid until"
        _field("approval", f"by {by}" + (f", {tense} {terminal.when(expires)}" if expires else ""))
    else:
        standing = "awaited" if approval["waiting"] else "not given"
        standing = standing if trusted else "unknown"
        note("approval", f"{standing}; {approval['reason']}")
    for name, value in approval["corrected_from"].items():
        was = json.dumps(value, ensure_ascii=False)
        _field("corrected", f"by {approval['corrected_by']}: {name}, which was {was}")
    if approval["waiting"] and approval["fixed"]:
        note("fixed", f"{', '.join(approval['fixed'])} (cannot be corrected)")


def _effect(
    effect: Document, workflows: bool, runs: bool = False, undoes: Document | None = None
) -> None:
    say()
    say((effect["tool"], "bold"), f"  {effect['id']}  ", terminal.state(effect["state"]))
    if not effect["trusted"]:
        note("", "This is what is known from before the bad record. More may have happened since.")
    _field("run", ", ".join(map(str, effect["runs"])) if runs else None)
    if undoes:
        _field("undoes", f"{undoes['tool']} {undoes['id']}")
    elif signal := effect["signal"]:
        _field("signal", f"{signal['name']}, to {signal['to']}")
        _field("key", signal["key"])
        _field("payload", _value(signal["payload"]))
        _field("part", ", ".join(effect["parts"]))
    else:
        _field("key", effect["key"])
        _field("tenant", effect["tenant"])
        # Nobody can answer for arguments that were cut short.
        args = without_diff(effect["tool"], effect["args"])
        _field("arguments", _value(args, whole=bool(effect["approval"])))
        _field("part", ", ".join(effect["parts"]))
        _field("resource", effect["resource"])
    if workflows:
        for workflow_id in (shown := effect["workflow_ids"][:MOST_PARTIES]):
            _field("workflow", workflow_id)
        if more := len(effect["workflow_ids"]) + effect["unlisted"] - len(shown):
            _field("", f"and {more:,} more")
    if not effect["signal"]:  # its provider is the ledger
        _contract(effect["contract"])
    if effect["approval"]:
        _approval(effect["approval"], effect["trusted"])
    for attempt in effect["attempts"]:
        unanswered = "no reply recorded" if effect["trusted"] else "unknown"
        seen = _seen(attempt["seen"] or unanswered, attempt["note"])
        if attempt["completes"]:
            seen += f"; {COMPLETES}"
        if proof := attempt["proof"]:
            seen += f"; {_PROOFS.get(proof, proof)}"
        if attempt["sent_id"] != effect["id"]:
            seen += f"; sent as {attempt['sent_id']}"
        note(f"attempt {attempt['number']}", f"{terminal.when(attempt['started'])} {seen}")
    if look := effect["last_look"]:
        seen = in_records(look["seen"]) if look["hook"] == RECORDS else look["seen"]
        seen = _seen(seen, look["note"])
        note(look["hook"], f"{terminal.when(look['at'])} {seen}")
    for report in effect["reports"]:
        seen = _seen(report["seen"], report["note"] or _value(report["result"]))
        source = f"by {report['producer']} in {report['message']}"
        note("reported", f"{terminal.when(report['at'])} {seen}; {source}")
    events([event for event in effect["events"] if event["record"] != "reacted"])
    _field("verified", _VERIFIED.get(effect["verified"]))
    _field("reserved to", effect["expires"] and terminal.when(effect["expires"]))
    for reaction in effect["reactions"]:
        _field("reaction", reaction)
    _field("decided by", effect["decided_by"])
    _field("dispute", effect["dispute"])
    _field("refusal", effect["refusal"])
    unstorable = effect["unstorable"] and f"could not be stored: {effect['unstorable']}"
    _field("result", unstorable or _value(effect["result"]))
    pruned(None if undoes else effect["pruned"])
    if effect["undo"]:
        _effect(effect["undo"], workflows=False, undoes=effect)


def pruned(found: Document | None) -> None:
    if found and "erasure" in found:
        _field("erased", f"{terminal.when(found['at'])}, as {found['erasure']} records")
    elif found:
        _field("pruned", f"{terminal.when(found['at'])}, to the archive {found['archive']}")


def _contract(contract: Document) -> None:
    label = "contract"
    for basis in ("established", "assumed", "unknown"):
        terms = [
            name
            if basis == "unknown" or term["value"] is True
            else f"{name}={_term(term['value'])}"
            for name, term in contract.items()
            if term["basis"] == basis
        ]
        if terms:
            note(label, f"{basis}: {', '.join(terms)}")
            label = ""


def _term(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.12g}s"


def _seen(seen: str, detail: str | None) -> str:
    return f"{seen} ({detail})" if detail else seen


def _value(value: Any, whole: bool = False) -> str | None:
    if value is None:
        return None
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > LONGEST_VALUE and not whole:
        return f"{text[:LONGEST_VALUE]}... (--json has all {len(text):,} characters)"
    return text


def _label(name: str) -> str:
    return f"  {name:<11} "


def _field(name: str, text: str | None) -> None:
    if text:
        say((_label(name), "dim"), text)
