"""Judges timers, signals and schedules by the provider's records and the senders' notes.

A wait begins only once the provider has answered the turn before it. So its end is judged against
the arrival of that turn, and a slow host cannot make a timer look early.

- early_timer: a turn arrived before its sleep, its timeout, its delay or its schedule allowed.
- signal_lost: a listener has committed, or has taken a later signal, without an acknowledged one.
- signal_twice: two turns took one signal, or one turn was sent with two payloads.
- signal_unwanted: a turn took one that was rolled back, or that was never sent.
- signal_out_of_order: they were taken in another order than they were sent in.
- signal_overlooked: a receive timed out, though its signal was acknowledged before it began.
- refused: a start or a signal was refused.
- double_run: one time of the schedule reached the provider from two runs.
- turn_missing: a workflow has committed, and the provider lacks one of its turns.
- went_on: a workflow took a turn after the wait in which it was to be aborted.

A workflow is `stuck` if, a minute after the last fault, it has not ended or one of its senders has
no answer. So is the schedule, unless it has been run for some time after that fault.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..bus.journal import Note
from ..judge import Evidence, Result
from ..mishaps.verdict import ENDED
from ..plan import Call
from . import plan
from .plan import NOTHING, SIGNALS, Case, Kind

OUTCOMES = ("committed", "aborted", "stuck", "wrongly_ended")
VIOLATIONS = (
    *("early_timer", "signal_lost", "signal_twice", "signal_unwanted", "signal_out_of_order"),
    *("signal_overlooked", "refused", "double_run", "turn_missing", "went_on"),
)
TIMERS, TIMEOUTS, SENT, REPEATS, TAKEN, SKIPPED, QUEUED = JUDGED = (
    "timer ended",
    "receive timed out",
    "signal acknowledged",
    "signal sent again",
    "signal taken",
    "time of the schedule skipped",
    "effect queued",
)

Turns = dict[int, list[Call]]  # the requests of each, oldest first
Found = Iterator[tuple[str, str]]  # violations, each with its problem


@dataclass
class Facts:
    """Its own times are Unix times. `clock_offset` makes one of a note's or a request's time."""

    cases: list[Case]
    states: dict[str, str]  # by workflow id
    runs: dict[float, str] = field(default_factory=dict)  # the schedule's, by their time
    asked: list[Note] = field(default_factory=list)
    acknowledged: list[Note] = field(default_factory=list)
    refused: list[Note] = field(default_factory=list)
    origin: float = 0.0
    calm_at: float = 0.0
    clock_offset: float = 0.0

    @property
    def due_runs(self) -> dict[float, str]:
        """Those up to the first after the last fault. The cycle's end may cut later ones short."""
        last = min((time for time in self.runs if time >= self.calm_at), default=math.inf)
        return {time: id for time, id in self.runs.items() if time <= last}


def unfinished(facts: Facts) -> Iterator[tuple[Kind, str, str]]:
    """What a cycle has yet to wait for: its kind, its workflow, and what it lacks."""
    answered = {note.name for note in (*facts.acknowledged, *facts.refused)}
    for case in facts.cases:
        ids = [case.workflow_id, *[f"{plan.RELAY}:{case.id}"] * (case.kind is Kind.RELAYED)]
        asks = [case.id, *map(case.item, SIGNALS if case.kind in plan.LISTENING else ())]
        if id := next((id for id in ids if facts.states.get(id) not in ENDED), None):
            yield case.kind, id, "has not ended"
        elif name := next((name for name in asks if name not in answered), None):
            yield case.kind, case.workflow_id, f"has a sender that got no answer to {name}"
    for id in facts.due_runs.values():
        if facts.states[id] not in ENDED:
            yield Kind.SCHEDULED, id, "has not ended"
    if all(time < facts.calm_at for time in facts.runs):
        yield Kind.SCHEDULED, plan.TICK, "has not been run since the last fault"


def judge(result: Result, facts: Facts, calls: list[Call], evidence: Evidence) -> None:
    _outcomes(result, facts, evidence)
    turns: dict[str, Turns] = {}
    for call in (call for call in calls if call.tool != plan.ERASE):
        id, _, turn = call.order.rpartition("+")
        turns.setdefault(id, {}).setdefault(int(turn), []).append(call)
    found = [("refused", f"{note.name} was refused: {note.attempt}") for note in facts.refused]
    found += _of_schedule(result, facts, turns.get(plan.TICK, {}))
    for case in facts.cases:
        own = dict(sorted(turns.get(case.id, {}).items()))
        checks = [_of_turns(case, facts, own), _of_timers(result, case, facts, own)]
        checks += [_of_signals(result, case, facts, own)] * (case.kind in plan.LISTENING)
        found += [(name, f"{case.workflow_id}: {why}") for check in checks for name, why in check]
    for violation, problem in found:
        result.fail(problem, "violations", violation)
    queued = (row for row in evidence.log if row["route_status"] == "queued")
    result.add("judged", QUEUED, by=len({row["effect_id"] for row in queued}))


def _outcomes(result: Result, facts: Facts, evidence: Evidence) -> None:
    stuck = set()
    for kind, id, lack in unfinished(facts):
        stuck.add(id)
        result.fail(f"{id} {lack}. {evidence.story(id)}", "workflows", kind, "stuck")
    kinds = {case.workflow_id: case.kind for case in facts.cases}
    for id, kind in (kinds | dict.fromkeys(facts.runs.values(), Kind.SCHEDULED)).items():
        state, wanted = facts.states.get(id), "aborted" if kind in plan.ABORTED else "committed"
        if id in stuck or state not in ENDED:
            continue
        if state == wanted:
            result.add("workflows", kind, wanted)
        else:
            problem = f"{id} was to be {wanted}: {evidence.story(id)}"
            result.fail(problem, "workflows", kind, "wrongly_ended")


def _answered_at(requests: list[Call]) -> float:
    return min((call.arrived for call in requests if call.status == "done"), default=math.inf)


def _first(notes: list[Note], name: str) -> float:
    return min((note.at for note in notes if note.name == name), default=math.inf)


def _of_turns(case: Case, facts: Facts, turns: Turns) -> Found:
    if case.kind in plan.ABORTED:
        if turns.keys() - ({0} if case.kind is not Kind.ABORTED_UNSTARTED else set()):
            yield "went_on", "it went on from a wait that only an abort could end."
    elif facts.states.get(case.workflow_id) == "committed":
        for turn in case.turns:
            if _answered_at(turns.get(turn, [])) == math.inf:
                yield "turn_missing", f"it committed, and the provider never did its turn {turn}."


def _of_timers(result: Result, case: Case, facts: Facts, turns: Turns) -> Found:
    if case.kind not in (*plan.TIMED, *plan.LISTENING):
        return
    for turn, (call, *_) in turns.items():
        if call.cents != NOTHING or (turn == 0) != (case.kind is Kind.LATER):
            continue
        if case.kind is Kind.LATER:
            began = _first(facts.asked, case.id)
        elif case.kind is Kind.UNTIL:
            began = facts.origin - facts.clock_offset
        else:
            began = _answered_at(turns.get(turn - 1, []))
        result.add("judged", TIMEOUTS if case.kind in plan.LISTENING else TIMERS)
        if (early := began + case.seconds - call.arrived) > 0:
            yield "early_timer", f"its turn {turn} came {early:.3f} seconds early."


def _of_signals(result: Result, case: Case, facts: Facts, turns: Turns) -> Found:
    sent = {n: at for n in SIGNALS if (at := _first(facts.acknowledged, case.item(n))) < math.inf}
    taken: list[int] = []
    for turn, requests in turns.items():
        if len({call.cents for call in requests}) > 1:
            yield "signal_twice", f"its turn {turn} was sent with more than one payload."
        if (payload := requests[0].cents) != NOTHING:
            taken.append(payload)
        elif turn > 0:
            began = _answered_at(turns.get(turn - 1, []))
            if waiting := [n for n, at in sent.items() if at < began and n not in taken]:
                yield "signal_overlooked", f"its turn {turn} timed out, beside signal {waiting[0]}."
    for number, times in Counter(taken).items():
        if number not in SIGNALS:
            yield "signal_unwanted", f"it took the signal {number}, which was never committed."
        elif times > 1:
            yield "signal_twice", f"it took the signal {number} {times} times."
    is_over = facts.states.get(case.workflow_id) == "committed"
    for number in sorted(sent.keys() - taken):
        if is_over or number < max(taken, default=0):
            yield "signal_lost", f"the signal {number} was acknowledged, and never taken."
    if (order := [n for n in dict.fromkeys(taken) if n in SIGNALS]) != sorted(order):
        yield "signal_out_of_order", f"it took its signals as {order}."
    tries = Counter(note.name for note in facts.asked)
    result.add("judged", SENT, by=len(sent))
    result.add("judged", REPEATS, by=sum(max(tries[case.item(n)] - 1, 0) for n in SIGNALS))
    result.add("judged", TAKEN, by=len(taken))


def _of_schedule(result: Result, facts: Facts, times: Turns) -> Found:
    for time, requests in times.items():
        name = facts.runs.get(time, f"{plan.TICK} at {time}")
        if len({(call.id, call.cents) for call in requests}) > 1:
            yield "double_run", f"{name} was run more than once."
        if (early := time - facts.clock_offset - requests[0].arrived) > 0:
            yield "early_timer", f"{name} was run {early:.3f} seconds early."
    for at, id in facts.runs.items():
        if facts.states[id] == "committed" and _answered_at(times.get(int(at), [])) == math.inf:
            yield "turn_missing", f"{id} committed, and the provider never did its turn."
    if facts.runs:
        every = int(max(facts.runs) - min(facts.runs)) + 1
        result.add("judged", SKIPPED, by=every - len(facts.runs))
