"""A5 to A8: what other workflows and outsiders get of an effect that is not final."""

from collections import deque
from typing import NamedTuple

from .history import History
from .model import EXTERNALLY_MEDIATED, NEVER, SPECULATION_SAFE, Askers, Effect, Workflow
from .report import Tally


def premature(history: History, tally: Tally) -> None:
    if not history.in_force & SPECULATION_SAFE:
        tally.not_judged.append("A5")
        return
    for effect in history.effects.values():
        if effect.provisional or effect.is_undo or _absent(effect):
            continue
        askers, sent = effect.askers, _undecided_attempt(history, effect)
        if sent is None:
            continue
        workflow = askers and _sender(history, askers, sent)
        if not (workflow or history).profiles & SPECULATION_SAFE:
            continue
        if not (askers and workflow) or sent == NEVER or effect.went_out == NEVER:
            tally.cannot_tell["A5"] += 1
            continue
        late = workflow.decision < workflow.abort < sent
        when = "after workflow {} aborted" if late else "before workflow {} was decided"
        message = f"Effect {effect.id} went out {when.format(workflow.name)}."
        ending = workflow.abort if late else min(askers.decision, workflow.decision, workflow.abort)
        lapse = askers.first.abort if askers.first.abort < sent else NEVER
        ranks = (askers.since, lapse, sent, effect.went_out, ending)
        tally.found("A5", message, [effect], ranks, [workflow])


def _undecided_attempt(history: History, effect: Effect) -> int | None:
    """The first that may have taken effect with no decision behind it; NEVER if none is known."""
    if not effect.attempts:
        return NEVER
    live = [rank for rank in effect.live.values() if history.events[rank]["event"] == "attempt"]
    attempts = live or [effect.last_attempt]
    return next((rank for rank in attempts if not history.is_decided(effect, rank)), None)


def _sender(history: History, askers: Askers, sent: int) -> Workflow:
    if sent == NEVER or askers.first.abort > sent:
        return askers.first
    named = history.events[sent].get("workflow")
    return history.workflows[named] if named else askers.keeper


def _absent(effect: Effect) -> bool:
    return effect.witnessed and effect.externalized == NEVER


def broken_dependencies(history: History, tally: Tally) -> None:
    if not history.depends:
        return
    dependents: dict[Effect, list[tuple[Effect | Workflow, int]]] = {}
    for rank in history.depends:
        event = history.events[rank]
        id = event.get("effect")
        dependent = history.effect(id) if id else history.workflow(event["workflow"])
        dependents.setdefault(history.effect(event["on"]), []).append((dependent, rank))
    broken = _reached(dependents, [effect for effect in dependents if effect.lost])
    doubted = _reached(dependents, [effect for effect in dependents if not effect.witnessed])
    for dependent in {**broken, **doubted}:
        if isinstance(dependent, Workflow):
            workflow, effects, ranks = dependent, [], []
            subject = "it"
        elif dependent.askers and dependent.askers.committed:
            workflow, effects, ranks = dependent.askers.committed, [dependent], [dependent.went_out]
            subject = f"its effect {dependent.id}"
        else:
            continue
        if workflow.commit == NEVER or any(e.witnessed and not e.stands for e in effects):
            continue
        if dependent not in broken or not all(effect.stands for effect in effects):
            tally.cannot_tell["A6"] += 1
            continue
        root, first, last = broken[dependent]
        through = "" if first == last else ", through others,"
        message = (
            f"Workflow {workflow.name} committed, but {subject} depends{through} on {root.id}, "
            f"which {root.fate}."
        )
        ranks += (first, last, *root.proof, workflow.commit)
        tally.found("A6", message, [*effects, root], ranks, [workflow])


def _reached(
    dependents: dict[Effect, list[tuple[Effect | Workflow, int]]], roots: list[Effect]
) -> dict[Effect | Workflow, tuple[Effect, int, int]]:
    """All that depends on a root: with the nearest root, and the first and last link from it."""
    reached: dict[Effect | Workflow, tuple[Effect, int, int]] = {}
    queue = deque((root, root, NEVER) for root in roots)
    while queue:
        effect, root, first = queue.popleft()
        for dependent, link in dependents.get(effect, ()):
            if dependent not in reached:
                start = link if first == NEVER else first
                reached[dependent] = root, start, link
                if isinstance(dependent, Effect):
                    queue.append((dependent, root, start))
    return reached


class _Hold(NamedTuple):
    """An effect's time on its resource."""

    sent: int
    until: int
    effect: Effect
    sender: Workflow
    keeper: Workflow
    group: object


def unordered(history: History, tally: Tally) -> None:
    if not history.in_force & EXTERNALLY_MEDIATED:
        tally.not_judged.append("A7")
        return
    holds = []
    for effect in history.effects.values():
        if not effect.resource or effect.is_undo or _absent(effect):
            continue
        askers, sent = effect.askers, effect.sent
        placed = askers and sent != NEVER and effect.went_out != NEVER
        tally.cannot_tell["A7"] += not (placed and effect.witnessed)
        if askers and placed:
            until = max(min(askers.keeper.release, effect.residue), effect.known)
            group = history.group(effect) or effect
            sender = _sender(history, askers, sent)
            keeper = sender if effect.residue < askers.keeper.release else askers.keeper
            holds.append(_Hold(sent, until, effect, sender, keeper, group))
    # For each resource: the holds of all workflows, and those of workflows under the profile.
    earlier: dict[tuple[str | None, bool], list[_Hold]] = {}
    for hold in sorted(holds, key=lambda hold: hold.sent):
        resource = hold.effect.resource
        for other in earlier.get((resource, not _mediated(hold.sender)), ()):
            ours = other.keeper is hold.sender or other.group == hold.group
            if other.until > hold.sent and not ours:
                _report_unordered(tally, other, hold)
                break
        for bound in {False, _mediated(hold.keeper)}:
            kept = [h for h in earlier.get((resource, bound), ()) if h.until > hold.sent]
            earlier[resource, bound] = _longest([*kept, hold])


def _mediated(workflow: Workflow) -> bool:
    return bool(workflow.profiles & EXTERNALLY_MEDIATED)


def _longest(holds: list[_Hold]) -> list[_Hold]:
    """At most five holds that include, for any workflow and group, the longest outside both.

    So a hot resource costs constant time for each effect. The longest hold serves everyone but
    its own workflow and its own group; each of those two needs a substitute, and that one another.
    """
    holds.sort(key=lambda hold: -hold.until)
    if len(holds) <= 5:
        return holds
    top = holds[0]
    others = [hold for hold in holds if hold.keeper is not top.keeper]
    foreign = [hold for hold in holds if hold.group != top.group]
    kept = [
        top,
        *others[:1],
        *[hold for hold in others if hold.group != others[0].group][:1],
        *foreign[:1],
        *[hold for hold in foreign if hold.keeper is not foreign[0].keeper][:1],
    ]
    return list(dict.fromkeys(kept))


def _report_unordered(tally: Tally, first: _Hold, second: _Hold) -> None:
    tally.cannot_tell["A7"] -= not second.effect.witnessed
    message = (
        f"Workflow {second.sender.name} sent {second.effect.id} to {second.effect.resource} while "
        f"{first.effect.id} of workflow {first.keeper.name} held it."
    )
    ranks = (first.sent, first.effect.went_out, second.sent, second.effect.went_out, first.until)
    effects = [first.effect, second.effect]
    tally.found("A7", message, effects, ranks, [first.keeper, second.sender])


def outlived(history: History, tally: Tally) -> None:
    for effect in history.effects.values():
        undone = effect.neutralized != NEVER or (effect.undo and not effect.witnessed)
        if effect.reaction != NEVER and effect.stands is False and undone:
            message = f"An outsider reacted to {effect.id}, which was undone."
            tally.found("A8", message, [effect], (effect.reaction, *effect.proof))
        elif not effect.witnessed:
            tally.cannot_tell["A8"] += 1
