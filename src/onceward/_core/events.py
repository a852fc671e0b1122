"""Records in plain words, for a workflow's page and for `show`. Notes are masked."""

import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .effect.contract import SIGNAL
from .effect.state import Effect
from .effect.traces import Attempt
from .records.identity import plain, sent_id, shorten
from .records.masking import Secrets
from .records.pruned import PRUNED
from .records.types import Fact, Json
from .safety.holds import moment
from .workflow.awaited import clock

RECORDS = "records"  # the hook that lists the provider's records
COMPLETES = "to complete what was partly done"
LONGEST_PAYLOAD = 200  # in a note

_PROOFS = {
    "absent": "proved absent",
    "void": "voided",
    "stored": "the provider has a refusal on record",
    "found": "it had happened",
}
_IN_RECORDS = {
    "confirmed": "show that it happened",
    "absent": "do not have it",
    "partial": "show that only part of it happened",
    "refused": "show that it was refused",
    "pending": "show that it is yet to be carried out",
}
_OF_WORKFLOWS = {
    "begun": "Begun",
    "claimed": "Taken up by a worker",
    "suspended": "Suspended",
    "cleared": "Cleared",
    "continued": "Told to go on",
    "committing": "Began to commit",
    "committed": "Committed",
    "aborting": "Began to abort",
    "aborted": "Aborted",
    "residue": "Ended with residue",
}
_STEPS = {
    "lapsed": "The reservation ran out",
    "deferred": "Put off, since its tool is paused",
    "queued": "Queued for its turn",
    "unqueued": "Taken out of its queue, since no worker has its tool",
    "suspected": "Quarantined, since the ledger may have lost records",
    "misfit": "A worker could not use the result that was given",
}
_SURVEYS = {
    "clear": "cleared it from quarantine",
    "confirmed": "found that it had happened",
    "refused": "found that it had been refused",
    "undone": "found that it had been undone",
}
_OF_PEOPLE = {
    "approved": "Approved by {}",
    "denied": "Denied by {}",
    "prompted": "{} asked for another look",
    "continued": "{} had it tried again",
    "accepted": "Accepted as residue by {}",
    "reacted": "{} reacted to it",
}
# Each without a person, and with one.
_OF_MESSAGES = {
    "sent": ("Sent", ""),
    "leaving": ("About to be handed to a relay's receiver or a remote consumer", ""),
    "forwarded": ("Delivered to another site, which is yet to reply", ""),
    "failed": ("A try failed", ""),
    "done": ("Done", "{} said that its work is done"),
    "retried": ("", "{} had it tried again"),
    "discarded": ("", "Discarded by {}"),
}


class Event(NamedTuple):
    kind: str  # attempt, observation, person or step
    text: str
    seen: str = ""  # the outcome that it tells of, if any
    by: str | None = None
    note: str = ""
    at: float = 0.0
    record: str = ""  # the kind of the record that it stands for
    attempt: Attempt | None = None


class Signalling(NamedTuple):
    """What an effect of the built-in tool for signals sends."""

    to: str
    name: str
    key: str | None
    payload: Json


def signalling(effect: Effect) -> Signalling | None:
    if effect.contract.tool != SIGNAL.tool:
        return None
    return Signalling(*(effect.args[name] for name in ("workflow_id", "name", "key", "payload")))


def of_workflow(facts: Iterable[Fact], hidden: Secrets) -> list[Event]:
    app, awaited = "", dict[str, str]()  # the name of the signal for each slot, empty for a sleep
    replies: dict[str, str | None] = {}

    def told(fact: Fact) -> Event | None:
        nonlocal app
        kind, _, body = fact.record
        app = body.get("app", app)
        if kind == "signalled":
            return _signalled(body, app, hidden)
        if kind == "waits":
            awaited[body["slot"]] = hidden.text(body.get("name", ""))
            replies[body["slot"]] = body.get("reply")
        if kind in ("waits", "woke", "unwaited"):
            if ask := replies.get(body["slot"]):
                verb = "Began to wait" if kind == "waits" else "Stopped waiting"
                return Event("step", f"{verb} for the reply to {ask}")
            return Event("step", _of_wait(kind, body, awaited.get(body["slot"], "")))
        if kind == "suspended" and (body.get("waits") or body.get("queued")):
            return Event("step", "Suspended while it waits")
        if not (text := _OF_WORKFLOWS.get(kind)):
            return None
        if "not_before" in body:
            text += f", to start at {_time(body['not_before'])}"
        by = body.get("by")
        return Event("person", f"{text} by {by}", kind, by) if by else Event("step", text, kind)

    return _in_order(facts, told, hidden)


def of_schedule(fact: Fact) -> Event:
    kind, _, body = fact.record
    last = f"last run for {_time(body['last'])}" if body["last"] else "not run yet"
    return Event("step", f"{body['cron']}, {last}", at=fact.at, record=kind)


def of_message(facts: Iterable[Fact], hidden: Secrets) -> list[Event]:
    def told(fact: Fact) -> Event | None:
        kind, _, body = fact.record
        if not (words := _OF_MESSAGES.get(kind)):
            return None
        by = body.get("by")
        return Event("person", words[1].format(by), by=by) if by else Event("step", words[0])

    return _in_order(facts, told, hidden)


def of_effect(effect: Effect, facts: Iterable[Fact], hidden: Secrets, whole: bool) -> list[Event]:
    """`effect` is as it may be shown. The facts are not `whole` if a bad record follows them."""
    own = [f for f in facts if f.record.effect_id == effect.id and f.record.kind != PRUNED]
    attempts = iter(effect.attempts)

    def told(fact: Fact) -> Event | None:
        kind, _, body = fact.record
        if kind == "attempt" or (kind == "intent" and "until" in body):
            attempt = next(attempts, None)
            return attempt and _attempt(effect, attempt, whole)
        return _by_person(kind, body) or _observation(kind, body) or _step(kind, body)

    kept = [_attempt(effect, one, whole) for one in attempts] if effect.pruned else []
    return kept + _in_order(own, told, hidden)


def in_records(seen: str) -> str:
    return f"The provider's records {_IN_RECORDS.get(seen, 'do not tell whether it happened')}"


def _in_order(
    facts: Iterable[Fact], told: Callable[[Fact], Event | None], hidden: Secrets
) -> list[Event]:
    """Each worker reads the clock with some slack, and the stream's order is the true one."""
    events, at = [], 0.0
    for fact in facts:
        at, (kind, _, body) = max(at, fact.at), fact.record
        if event := told(fact):
            notes = (body.get(name) for name in ("note", "reason", "why", "dispute"))
            note = event.note or hidden.text("; ".join(filter(None, notes)))
            events.append(event._replace(at=at, record=kind, note=note))
    return events


def _time(time: float) -> str:
    return clock(moment(time))


def _of_wait(kind: str, body: dict[str, Json], name: str) -> str:
    if kind == "waits":
        until = f" until {_time(body['until'])}" if "until" in body else ""
        return (f"Began to wait for the signal {name}" if name else "Began to sleep") + until
    if kind == "unwaited":
        return f"Stopped waiting for the signal {name}" if name else "Stopped sleeping"
    if "signal" in body:
        return f"Took the signal {name}"
    return f"No signal {name} came in time" if name else "Woke up"


def _signalled(body: dict[str, Json], app: str, hidden: Secrets) -> Event:
    by, to = body["by"], f" to {body['to']}" if body.get("to") else ""
    text = f"{by} sent the signal {hidden.text(body['name'])}{to}"
    note = f"key {shorten(hidden.text(body['key']), 80)}"
    if (payload := hidden.value(plain(body["payload"]))) is not None:
        note = f"{shorten(json.dumps(payload, ensure_ascii=False), LONGEST_PAYLOAD)}; {note}"
    return Event("observation" if by == app else "person", text, by=by, note=note)


def _attempt(effect: Effect, attempt: Attempt, whole: bool) -> Event:
    seen = attempt.seen or ("" if whole else "unknown")
    purpose = f", {COMPLETES}" if attempt.number in effect.completions else ""
    text = f"Attempt {attempt.number}{purpose}: {seen.replace('_', ' ') or 'no reply yet'}"
    if attempt.round:
        text += f", sent as {sent_id(effect.id, attempt.round)}"
    return Event("attempt", text, seen, None, attempt.note, attempt.started, attempt=attempt)


def _by_person(kind: str, body: dict[str, Json]) -> Event | None:
    if not (by := body.get("decided_by" if kind == "withdrawn" else "by")):
        return None
    if kind == "decided":
        text = f"{by} said that {'it happened' if body['happened'] else 'it did not happen'}"
        text += f", going by {body['source']}" if body.get("source") else ""
        text += ", and gave its result" if "result" in body else ""
    elif kind == "verified":
        text = f"{by} said that what it undoes {'is gone' if body['gone'] else 'still stands'}"
    elif kind == "surveyed":
        text = f"{by} {_survey(body)}"
    elif kind == "withdrawn":
        text = f"{by} gave the call up"
    elif kind in _OF_PEOPLE:
        text = _OF_PEOPLE[kind].format(by) + (", with a correction" if "args" in body else "")
    else:
        return None
    return Event("person", text, by=by)


def _observation(kind: str, body: dict[str, Json]) -> Event | None:
    if kind == "listed":
        rows, by = body["rows"], body.get("by")
        found = f"{rows:,} rows" if rows > 1 else "one row" if rows else "no row"
        source = f" ({body['source']})" if body.get("source") else ""
        text = f"The provider's records{source} have {found} for it"
        return Event("observation", text + (f", as {by} found" if by else ""), "disputed", by)
    if kind == "surveyed":
        return Event("observation", f"A lookup {_survey(body)}", body["seen"])
    if kind not in ("looked", "verified", "reported"):
        return None
    if body.get("hook") == RECORDS:
        return Event("observation", in_records(body["seen"]), body["seen"])
    source = f"Report by {body['producer']}" if kind == "reported" else body.get("hook", "verify")
    text = f"{source[0].upper()}{source[1:]}: {body['seen'].replace('_', ' ')}"
    proof = f" ({_PROOFS.get(body['proof'], body['proof'])})" if "proof" in body else ""
    return Event("observation", text + proof, body["seen"])


def _survey(body: dict[str, Json]) -> str:
    return _SURVEYS.get(body["seen"], "could not clear it")


def _step(kind: str, body: dict[str, Json]) -> Event | None:
    if kind in _STEPS:
        return Event("step", _STEPS[kind])
    if kind in ("intent", "joined") and "approval" in body:
        return Event("step", "Asked for approval")
    return Event("step", "Asked for") if kind == "intent" else None
