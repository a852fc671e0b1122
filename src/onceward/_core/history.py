"""Our side of an effect history, in the format of docs/histories.md, from one stream's records."""

import math
from collections.abc import Iterable, Iterator

from .effect.key import Key
from .effect.state import BARE, Effect
from .effect.steps import bare_state
from .records.identity import digest, is_workflow, sent_id
from .records.pruned import PRUNED
from .records.types import Fact, Json
from .workflow.state import Workflow

Event = dict[str, Json]

LONGEST_KEY = 200  # that is written out in an operation's name

_OUTCOMES = {"confirmed": "confirmed", "refused": "failed", "not_sent": "failed"}


def events(stream: str, facts: Iterable[Fact], until: float = math.inf) -> Iterator[Event]:
    if not (is_workflow(stream) or stream.startswith("effect:")):
        return iter(())
    return (_of_workflow if is_workflow(stream) else _of_key)(_in_time(facts, until))


def workflow_name(app: str, id: str, run: int = 1) -> str:
    """A retry is a workflow of its own. No app's name holds a # or a colon."""
    return f"{app}:{id}" if run == 1 else f"{app}#{run}:{id}"


def _in_time(facts: Iterable[Fact], until: float) -> Iterator[tuple[Fact, float]]:
    """Each worker reads the clock with some slack, and the stream's order is the true one."""
    at = 0.0
    for fact in facts:
        at = max(at, fact.at)
        if at > until:
            return
        yield fact, at


def _of_workflow(facts: Iterable[tuple[Fact, float]]) -> Iterator[Event]:
    workflow = Workflow()
    basis: list[str] = []
    for fact, at in facts:
        workflow.apply(fact)
        if workflow.parent:
            continue  # its effects are those of the workflow that runs it
        kind, effect_id, body = fact.record
        about = {"at": at, "workflow": workflow_name(workflow.app, workflow.id, workflow.number)}
        if kind == "begun" and workflow.policy.require:
            yield {"event": "profile", **about, "require": list(workflow.policy.require)}
        elif kind == "asked":
            yield {"event": "ask", **about, "effect": effect_id}
        elif kind == "upheld":
            basis = body["on"]
        elif kind == "committing":
            yield {"event": "decide", **about}
        elif kind == "committed":
            needed = (a.effect_id for s, a in workflow.asks.items() if s not in workflow.excused)
            for id in dict.fromkeys(needed):
                yield {"event": "required", **about, "effect": id}
            for id in basis if workflow.upheld else ():
                yield {"event": "depend", **about, "on": id}
            yield {"event": "commit", **about}
        elif kind in ("aborted", "residue"):
            yield {"event": "abort", **about, "residue": [r["effect_id"] for r in workflow.residue]}


def _prolongs_call(fact: Fact, was_resolved: bool) -> bool:
    """A call ends with its outcome, whatever a workflow that shares the effect does later."""
    kind, _, body = fact.record
    return not was_resolved or (kind == "joined" and body["by"].startswith(BARE))


def _of_key(facts: Iterable[tuple[Fact, float]]) -> Iterator[Event]:
    key, changed = Key(), {}
    bare: dict[str, bool] = {}  # whether each call has had its turn
    kept: dict[str, Effect] = {}
    for fact, at in facts:
        kind, id, body = fact.record
        was_resolved = (earlier := key.find(id)) is not None and earlier.resolved
        key.apply(fact)
        if kind == PRUNED:
            kept = {effect.id: effect for effect in key.effects.values() if effect.members}
        if kind == PRUNED or key[id].pruned:
            if (effect := kept.pop(id, None) if kind == "joined" else None) and effect.pruned:
                # Those who had it before are gone from the history, and still keep it standing.
                name = workflow_name(key.app, f"pruned {id}")
                keeper = {"at": effect.pruned.changed, "workflow": name}
                yield {"event": "required", **keeper, "effect": id}
                yield {"event": "commit", **keeper}
            continue
        if _prolongs_call(fact, was_resolved):
            changed[id] = at
        about = {"at": at, "effect": id}
        if kind in ("intent", "joined") and body["by"].startswith(BARE) and not bare.get(id):
            bare[id] = not body.get("parked")
            yield from _call(key, id, at) if bare[id] else ()
        if kind == "intent" and (group := key[id].contract.commutes):
            yield {"event": "commute", **about, "group": group}
        if kind == "attempt" or (kind == "intent" and "until" in body):
            if original := key.undone_by(key[id]):
                yield {"event": "compensate", "at": at, "effect": original.id, "by": id}
            yield {"event": "attempt", **about, **_attempt(key, key[id])}
        elif kind == "observed":
            outcome = _OUTCOMES.get(body["seen"], "unknown")
            yield {"event": "observe", **about, "attempt": body["attempt"], "outcome": outcome}
            if body.get("proof") == "stored":
                yield {"event": "observe", **about, "outcome": "failed", "source": "stored"}
        elif kind in ("looked", "reported"):
            outcome = "failed" if "proof" in body else "unknown"
            outcome = "confirmed" if body["seen"] == "confirmed" else outcome
            source = body["hook" if kind == "looked" else "message"]
            yield {"event": "observe", **about, "outcome": outcome, "source": source}
        elif kind == "decided":
            outcome = "confirmed" if body["happened"] else "failed"
            yield {"event": "observe", **about, "outcome": outcome, "source": "person"}
        elif kind == "surveyed":
            yield from _found(key[id], body["seen"], at)
        elif kind == "reacted":
            yield {"event": "react", **about, "by": body["by"]}
    for id, had_its_turn in bare.items():
        yield from () if had_its_turn else _call(key, id, changed[id])
        if (state := bare_state(key[id])) != "open":
            call = {"at": changed[id], "workflow": workflow_name(key.app, id)}
            left = {"residue": [id]} if state == "residue" else {}
            yield {"event": "commit" if state == "committed" else "abort", **call, **left}


def _found(effect: Effect, seen: str, at: float) -> Iterator[Event]:
    """What a survey has learnt of attempts whose records are lost."""
    looked = {"event": "observe", "at": at, "source": "lookup"}
    if seen == "undone" and effect.undo:
        yield {"event": "compensate", "at": at, "effect": effect.id, "by": effect.undo.id}
        yield {**looked, "effect": effect.undo.id, "outcome": "confirmed"}
    elif seen == "confirmed" or (seen == "refused" and effect.outcome):
        yield {**looked, "effect": effect.id, "outcome": _OUTCOMES[seen]}


def _call(key: Key, id: str, at: float) -> Iterator[Event]:
    """A call outside any workflow is decided by being made, or by its turn at a resource."""
    call = {"at": at, "workflow": workflow_name(key.app, id)}
    yield {"event": "required", **call, "effect": id}
    yield {"event": "decide", **call}


def _attempt(key: Key, effect: Effect) -> Event:
    tool = effect.contract.tool
    fields: Event = {"attempt": len(effect.attempts), "tool": tool}
    if effect.key is not None and not key.undone_by(effect):
        name = effect.key if len(effect.key) <= LONGEST_KEY else digest(effect.key)
        whose = f"@{effect.tenant}" if effect.tenant else ""
        fields["operation"] = f"{key.app}{whose}:{tool}:{name}"
    if effect.resource:
        fields["resource"] = f"{key.app}:{effect.resource}"
    if effect.contract.expires_in is not None:
        fields["provisional"] = True
    if effect.round:
        fields["sent_as"] = sent_id(effect.id, effect.round)
    return fields
