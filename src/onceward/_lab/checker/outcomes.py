"""A1 to A4: whether each effect's fate agrees with what its workflows were told."""

from .history import History
from .model import COMPENSATION_SAFE, NEVER, Effect
from .report import Tally


def duplicates(history: History, tally: Tally) -> None:
    believed: dict[str, Effect] = {}
    reported: set[frozenset[Effect]] = set()
    for effect in history.effects.values():
        twins = [*history.overlaps.get(effect, ())]
        for operation in effect.operations if effect.stands else ():
            # Without a witness the order of events is open, but not what stands at the end.
            other = believed.setdefault(operation, effect)
            if other is not effect and not (other.witnessed and effect.witnessed):
                twins.append((other, operation, other.went_out, effect.went_out))
        if effect.twice:
            message = f"Effect {effect.id} took effect more than once."
            tally.found("A1", message, [effect], effect.twice)
            continue
        for other, operation, *ranks in twins:
            if (pair := frozenset((other, effect))) not in reported:
                reported.add(pair)
                message = f"Effects {other.id} and {effect.id} of {operation} stood at once."
                tally.found("A1", message, [other, effect], ranks)
        tally.cannot_tell["A1"] += not (twins or effect.witnessed)


def missing(history: History, tally: Tally) -> None:
    if not history.workflows:
        tally.cannot_tell["A2"] = len(history.effects)
    judged: set[tuple[str, str | None, str | None]] = set()
    best: dict[str, Effect] = {}
    for rank in history.required:
        event = history.events[rank]
        workflow = history.workflows[event["workflow"]]
        id, operation = event.get("effect"), None if event.get("effect") else event["operation"]
        if workflow.commit == NEVER or (workflow.name, id, operation) in judged:
            continue
        judged.add((workflow.name, id, operation))
        effect = history.effect(id) if id else best.get(event["operation"])
        if not effect and operation in history.operations:
            effect = best[operation] = min(history.operations[operation], key=_shortfall)
        if effect and effect.lost:
            witness = history.witness_of_unsent(effect.tool) if effect.witnessed else NEVER
            proof, fate = (*effect.proof, witness), effect.fate
        elif not effect and (witness := history.witness_of_unsent(event.get("tool"))) != NEVER:
            proof, fate = (witness,), "never took effect"
        else:
            tally.cannot_tell["A2"] += not (effect and effect.witnessed)
            continue
        message = f"Workflow {workflow.name} committed, but {id or operation} {fate}."
        ranks = (rank, workflow.commit, *proof)
        tally.found("A2", message, [effect] if effect else [], ranks, [workflow])


def _shortfall(effect: Effect) -> tuple[bool, bool]:
    return effect.lost, not effect.witnessed


def blind_undos(history: History, tally: Tally) -> None:
    for effect in history.effects.values():
        if effect.blind_undo:
            message = f"An undo of {effect.id} was issued while its outcome was unknown."
            tally.found("A3", message, [effect], effect.blind_undo)
        elif not effect.attempts and not effect.is_undo and effect.known == NEVER:
            # It went out or was undone, yet the runtime's account of it is missing.
            tally.cannot_tell["A3"] += min(effect.externalized, effect.compensated) != NEVER


def leftovers(history: History, tally: Tally) -> None:
    for effect in history.effects.values():
        askers = effect.askers
        if not askers:
            gone = effect.witnessed and not effect.stands
            tally.cannot_tell["A4"] += not (gone or effect.is_undo)
            continue
        last = askers.keeper
        if last.abort == NEVER:
            continue
        if not effect.stands:
            tally.cannot_tell["A4"] += not effect.witnessed
            continue
        named = effect.residue != NEVER
        if named:
            tally.residue.append(effect.id)
        if not named or askers.profiles & COMPENSATION_SAFE:
            how = "as residue, which its profile forbids" if named else "and was not reported"
            message = f"Workflow {last.name} aborted, but {effect.id} stands {how}."
            ranks = (askers.since, *effect.proof, last.abort, effect.residue)
            tally.found("A4", message, [effect], ranks, [askers.first, last])
