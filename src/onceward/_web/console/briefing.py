"""An item in plain words: what was tried, what is known, and what to look for. All is masked."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ..._app.values import schemas
from ..._core.effect import steps
from ..._core.effect.contract import is_apply
from ..._core.effect.state import Effect
from ..._core.effect.traces import Attempt
from ..._core.records.identity import canonical, plain, sent_id, shorten
from ..._core.records.types import Json
from ..._core.safety import holds, quarantine, secrets
from ..._core.safety.secrets import Secrets
from ..._core.workflow.workspace import has_diff, without_diff
from . import inbox_forms as forms
from . import render
from .briefing_choices import Choice, choices, correctable
from .inbox_items import Item, Leadup

MOST_ATTEMPTS = 5
MOST_IN_LINE = 6  # of an item's values, in the line that tells it from others

_TITLES = {
    "unknown": "Did {it} happen?",
    "quarantined": "Did {it} happen in records that were lost?",
    "partial": "Only part of {it} happened",
    "unsent": "{it} has not gone out",
    "unsettled": "Can an attempt at {it} still land?",
    "disputed": "The evidence on {it} conflicts",
    "unverified_undo": "Did {it} work?",
    "approval": "May {it} go out?",
    "refused": "{it} was refused after the point of no return",
    "expired": "The reservation {it} has expired",
    "residue": "{it} was not undone",
    "uncertain": "Did {it} act before its error?",
    "unfinished": "{it} belongs to work that was not called again",
    "unasked": "{it} happened, but is no longer asked for",
    "result_lost": "The result of {it} is missing",
    "resource": "{it} waits for a resource",
    "dependency": "{it} waits for another workflow",
    "paused": "{it} waits while its tool is paused",
    "stalled": "{it} cannot be run to its end",
    "bug": "{it} has met a bug",
    "diverged": "{it} went another way when it was run again",
    "stale": "{it} conflicts with changes to its folder",
    "crashed": "{it} takes its workers down",
    "bad_seal": "The records of {it} cannot be trusted",
    "failing": "{it} keeps failing",
    "behind": "{it} waits for an earlier one",
    "revoked": "{it} is from a revoked key",
    "unverified_message": "{it} cannot be verified",
}
# What to do at the provider before deciding.
_ADVICE = {
    "unknown": "Search the provider's records for this request.",
    "quarantined": "Search the provider's records for this request, under any id.",
    "partial": "Find the part that happened. Complete it or remove it, and then say which.",
    "disputed": "It may be there twice, or not at all. Put that right, and then say which holds.",
    "unsettled": "Make sure that no request with this id is still queued or on its way.",
    "unverified_undo": "Look whether what this was to undo is really gone.",
    "uncertain": "Look whether it changed anything before it failed.",
    "residue": "Find it, and put it right by hand if it must not stay.",
    "result_lost": "Find it, and note what the tool would have returned.",
    "expired": "Look whether the reservation can still be confirmed, or make another.",
}
_IF_UNDONE = "If it happened and was undone, choose “Abort” first, and then “It did not”."
_WHILE_PAUSED = (
    "It goes out by itself once the provider answers again, or the tool is resumed in the banner "
    "above. It needs no decision."
)
_SEEN = {
    None: "under way",
    "unknown": "outcome unknown",
    "not_sent": "not sent",
    "pending": "accepted, not yet carried out",
    "partial": "partly carried out",
    "uncertain": "answered with an error",
    "absent": "found nothing",
    "stands": "it still stands",
}
_PROOFS = {"found": "it happened", "denied": "a person ruled it out"}


class Event(NamedTuple):
    at: float
    what: str
    note: str = ""


class Search(NamedTuple):
    """What identifies the effect at its provider."""

    advice: str
    ids: list[str]
    key: str | None
    start: float | None = None
    end: float | None = None
    late: str = ""


@dataclass(slots=True)
class Briefing:
    token: forms.Token
    kind: str
    title: str
    id: str
    app: str
    workflow_ids: tuple[str, ...]
    since: datetime
    known: list[str]
    choices: list[Choice]
    otherwise: str  # what is said where there is no choice
    tool: str = ""
    values: list[tuple[str, Json]] = field(default_factory=list)
    result: list[Json] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    traceback: str = ""
    left_out: int = 0  # earlier attempts
    search: Search | None = None
    fields: list[forms.Field] = field(default_factory=list)
    context: list[str] = field(default_factory=list)  # whose it is, and since when
    result_label: str = ""  # empty if a result would be of no use
    result_hint: str = ""
    leadup: Leadup | None = None
    revoked: str = ""  # the producer, if that is why it is held

    @property
    def name(self) -> str:
        return self.token.name

    @property
    def facts(self) -> list[str]:
        """What tells it from items with the same title, as those with no key have."""
        values = (f"{name}={shorten(canonical(v), 60)}" for name, v in self.values[:MOST_IN_LINE])
        return [*values, *["…"] * (len(self.values) > MOST_IN_LINE), *self.context]


def hidden_in(item: Item) -> Secrets:
    involved = (item.effect, item.original, item.own, *item.workflows.values())
    return secrets.of(*filter(None, involved))


def of(item: Item) -> Briefing:
    hold, effect, hidden = item.hold, item.effect, hidden_in(item)
    title = _TITLES.get(hold.kind, "{it} is held")
    if hold.kind == "quarantined" and effect and effect.outcome:
        title = "Does {it} still stand?"
    told = Briefing(
        forms.Token.of(item),
        hold.kind,
        hidden.text(title.format(it=_subject(item))),
        hold.effect_id,
        item.app,
        hold.workflow_ids,
        item.listed or hold.since,
        [hold.reason],
        choices(item),
        hidden.text(hold.action),
    )
    if effect:
        shown = secrets.shown(effect, hidden)
        _add_effect(told, item, shown)
        if any(choice.action == "correct" for choice in told.choices):
            told.fields = forms.fields(
                plain(effect.args), shown.args, correctable(effect), item.types
            )
        told.choices = [c for c in told.choices if c.action != "correct" or told.fields]
        _add_result(told, item, effect)
    elif item.message and item.message.id:
        letter = item.message.letter
        told.values = [("from", letter.producer), ("key", letter.key), ("payload", letter.payload)]
        told.events = [Event(item.message.created, "Sent")]
        told.revoked = letter.producer if hold.kind == "revoked" else ""
    elif item.own and item.own.args:
        told.values = list(secrets.args_of(item.own).items())
    told.traceback = hidden.text(hold.traceback)
    told.known = [hidden.text(sentence) for sentence in told.known]
    told.context = list(map(hidden.text, _context(item)))
    return told


def _context(item: Item) -> list[str]:
    state, hold = item.effect or item.own or item.message, item.hold
    tenant = getattr(state, "tenant", None)
    found = [f"tenant {shorten(tenant, 60)}"] if tenant else []
    found += (f"workflow {shorten(id, 60)}" for id in hold.workflow_ids[:2] if hold.effect_id)
    if hold.conversation:
        found.append(f"conversation {shorten(hold.conversation, 60)}")
    began = getattr(state, "created", 0) or getattr(state, "begun", 0) or hold.since
    found.append(render.templates.filters["stamp"](began))
    if hold.effect_id and not (item.effect and item.effect.key is not None):
        found.append(f"id {hold.effect_id[:12]}…")  # all else can be the same
    return found


def _add_result(told: Briefing, item: Item, effect: Effect) -> None:
    """Whether "it happened" needs a result, and of what shape."""
    types, tool = item.types, effect.contract.tool
    takes = next((choice.result for choice in told.choices if choice.result), "")
    if takes == "optional" and (item.original or schemas.is_nothing(types.result)):
        why = "nothing uses that of an undo" if item.original else f"{tool} returns nothing"
        told.result_hint = f"No result is needed: {why}."
        told.choices = [choice._replace(result="") for choice in told.choices]
    elif takes:
        need = "optional: code that uses it waits until it is given"
        if takes == "required":
            need = "needed"
        elif types.undo and types.undo.uses_result and effect.revocable and not effect.wanted:
            need = "needed: the undo waits until it is given"
        told.result_label = f"Result ({need})"
        told.result_hint = f"Give {schemas.in_words(types.result)}."


def _subject(item: Item) -> str:
    if (effect := item.effect) and is_apply(effect.contract.tool) and has_diff(effect.args):
        return f"the changes to {shorten(effect.args['folder'], 80)}"
    if effect:
        key = "" if effect.key is None else f" for “{shorten(effect.key, 80)}”"
        undoes = f", the undo of {item.original.contract.tool}," if item.original else ""
        return (
            f"{effect.contract.tool}{undoes}{key}{f' of {effect.tenant}' if effect.tenant else ''}"
        )
    if item.message and item.message.id:
        return f"The message “{shorten(item.message.letter.key, 80)}” to {item.hold.tool}"
    if item.hold.tool:
        return f"A message to {item.hold.tool}"
    return shorten(next(iter(item.hold.workflow_ids), item.hold.effect_id or item.stream), 80)


def _add_effect(told: Briefing, item: Item, effect: Effect) -> None:
    told.tool, told.leadup = effect.contract.tool, item.leadup
    args = without_diff(told.tool, effect.args) if item.leadup.diffs else effect.args
    told.values = list((args or {}).items())
    told.known = [told.known[0].replace(f" (effect {effect.id})", "")]
    if told.kind == "approval":
        told.known = _of_approval(item, effect)
    if item.original:
        told.result = [secrets.shown(item.original).result]
    elif effect.outcome == "confirmed" and not effect.unstorable:
        told.result = [effect.result]
    told.left_out = max(0, len(effect.attempts) - MOST_ATTEMPTS)
    events = [_attempt(attempt) for attempt in effect.attempts[-MOST_ATTEMPTS:]]
    for report in effect.reports[-MOST_ATTEMPTS:]:
        events.append(Event(report.at, f"{report.producer} reported: {report.seen}", report.note))
    if look := effect.look:
        seen = "no answer" if look.seen == "unknown" else _SEEN.get(look.seen, look.seen)
        events.append(Event(look.at, f"Last {look.hook}: {seen}", look.note))
    told.events = sorted(events) or [Event(effect.created, "Asked for")]
    if effect.prompted > max(answer.at if answer else 0 for answer in (look, effect.suspicion)):
        told.known.append("Another look has been asked for, and no worker has answered yet.")
    if effect.doubts and effect.doubts[-1].seen is None:
        told.known.append("An attempt is under way. Its outcome can be decided once it has ended.")
    if told.kind == "paused":
        told.known.append(_WHILE_PAUSED)
    is_being_completed = told.kind == "partial" and not steps.is_left_half_done(effect)
    if advice := holds.COMPLETING if is_being_completed else _ADVICE.get(told.kind):
        told.search = _search(advice, effect, item.now.earliest)


def _of_approval(item: Item, effect: Effect) -> list[str]:
    why = effect.approval.reason.removesuffix(".") if effect.approval else ""
    if effect.approval and effect.approval.by:
        why = f"the one by {effect.approval.by} ran out before it was sent"
    known = [f"Nothing is sent without an approval: {why}."]
    for earlier in map(secrets.shown, list(item.key.effects.values())[-2:-1] if item.key else ()):
        if earlier.state == "confirmed":
            known.append("A request like it has already happened.")
        elif earlier.state == "refused":
            known.append(f"The last request like it was refused: {earlier.refusal}")
    return known


def _attempt(attempt: Attempt) -> Event:
    seen = _SEEN.get(attempt.seen, attempt.seen)
    later = f", then {_PROOFS.get(attempt.proof, 'ruled out')}" if attempt.proof else ""
    return Event(attempt.started, f"Attempt {attempt.number}: {seen}{later}", attempt.note)


def _search(advice: str, effect: Effect, now: float) -> Search:
    sent = [attempt for attempt in effect.attempts if attempt.seen != "not_sent"]
    rounds = sorted({attempt.round for attempt in sent} or {effect.round})
    search = Search(advice, [sent_id(effect.id, n) for n in rounds], effect.key)
    if effect.suspicion and effect.quarantined:
        start = min([effect.suspicion.since, *(attempt.started for attempt in sent)])
        late = "The ledger may have lost what was sent in this time, and that can land later."
        if effect.outcome:
            advice = "It is known to have happened. Search the provider's records for its undo."
        elif effect.contract.undo:
            advice += f" {_IF_UNDONE}"
        ids = list(dict.fromkeys([*search.ids, quarantine.asked_id(effect)]))
        return Search(advice, ids, effect.key, start, effect.suspicion.until, late)
    if not sent:
        return search
    end = max(attempt.ended or attempt.until for attempt in sent)
    settles = max((steps.settles(effect, attempt) for attempt in effect.doubts), default=end)
    if settles == math.inf:
        late = "It may have landed later: the tool does not say how long a request can take."
        return search._replace(start=sent[0].started, end=end, late=late)
    late = "It can still land, so finding nothing proves nothing yet." if settles > now else ""
    return search._replace(start=sent[0].started, end=max(end, settles), late=late)
