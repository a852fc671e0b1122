"""What a person can do about an item, and what each choice will cause.

Each choice is first tried on a draft that is thrown away. So only what the rules would accept is
offered, and the words are read off the state that would follow.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..._core.effect import evidence
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.effect.steps import awaits_approval
from ..._core.errors import Conflict
from ..._core.records.identity import digest
from ..._core.workflow.state import Workflow
from ..._runtime.admin import decisions
from ..._runtime.stream import Draft, Stream
from .inbox_items import Item

LABELS = {
    "happened": "It happened",
    "not_happened": "It did not",
    "look_again": "Look again",
    "approve": "Approve",
    "correct": "Approve as corrected",
    "deny": "Deny",
    "accept": "Accept residue",
    "continue": "Continue",
    "abort": "Abort",
}

# For a workflow's own hold: the label and the outcome of "it happened", and of "it did not".
_OF_SNAG = {
    ("refused", True): ("Commit without it", "The workflow commits, and {tool} is not sent."),
    ("refused", False): ("Try it again", "The workflow asks for {tool} again, as a new effect."),
    ("expired", True): ("I confirmed it by hand", "The workflow commits. No confirm is sent."),
    ("expired", False): ("Confirm all the same", "The confirm is sent, late, and may be refused."),
    ("unfinished", False): ("Undo that part", "That part is undone, and the workflow goes on."),
    ("residue", True): ("Commit all the same", "The workflow commits, and {tool} stays standing."),
    ("unasked", True): ("Keep it", "{tool} stays standing, and the workflow commits."),
    ("result_lost", True): ("Supply the result", "The workflow goes on with the result given."),
    ("uncertain", True): (LABELS["happened"], "{tool} counts as done, and the commit goes on."),
    ("uncertain", False): (LABELS["not_happened"], "{tool} counts as refused, and is not sent."),
}
_OF_MESSAGE = {
    "not_happened": ("Try it again", "It is handed to its handler again, with all of its tries."),
    "happened": ("It was handled", "It is marked done, and no handler will see it."),
    "abort": ("Discard", "It is discarded, and no handler will see it."),
}


class Choice(NamedTuple):
    action: str  # one of LABELS
    label: str
    outcome: str
    target: str = ""  # what an abort gives up
    result: str = ""  # "optional" or "required", if it takes one
    suffix: str = ""  # tells apart the aborts of workflows that share an effect

    @property
    def name(self) -> str:
        return self.action + self.suffix


def choices(item: Item) -> list[Choice]:
    kind = item.hold.kind
    if kind == "bad_seal":
        return []
    if kind == "unverified_message":
        outcome = "It is deleted for good. It never entered the ledger."
        return [Choice("abort", "Discard", outcome)]
    if item.message:
        return [
            Choice(action, *words)
            for action, words in _OF_MESSAGE.items()
            if (kind, action) != ("behind", "not_happened")
        ]
    key, effect = item.key, item.effect
    return [
        *(_of_effect(item, key, effect) if key and effect else ()),
        *_ways_on(item),
        *_aborts(item),
    ]


def _ways_on(item: Item) -> Iterator[Choice]:
    if item.own and item.own.mishap and item.own.mishap.then:
        yield _plain("continue", f"It is run again, and {item.own.mishap.then}.")
    elif item.own and item.own.name and (item.own.mishap or item.own.stall):
        yield _plain("continue", "It is run again now.")
    elif item.hold.kind == "crashed":
        yield _plain("continue", f"{item.hold.tool} is tried once more, where that is safe.")


def _of_effect(item: Item, key: Key, effect: Effect) -> Iterator[Choice]:
    tool, is_residue = effect.contract.tool, item.hold.kind == "residue" and not item.own
    if awaits_approval(effect, item.now):
        when = "once all that it waits for is ready" if effect.state == "parked" else "now"
        yield _plain("approve", f"{tool} is sent {when}, with the arguments shown.")
        if correctable(effect):
            yield _plain("correct", f"{tool} is sent {when}, with the arguments as you set them.")
        staged = any(workflow.phase == "committing" for workflow in item.workflows.values())
        then = "Its workflow cannot commit." if staged else "Its caller is told so, and why."
        yield _plain("deny", f"{tool} is refused, and nothing is sent. {then}")
    for happened in (False,) if is_residue else (True, False):
        with suppress(Conflict):
            yield _resolution(item, key, effect, happened)
    with suppress(Conflict):
        evidence.prompted(effect, "", item.now)
        yield _plain("look_again", "A worker asks the provider now. Nothing is sent or decided.")
    if is_residue:
        yield _plain("accept", "It leaves the inbox, and stays on record. Nothing is sent.")


def correctable(effect: Effect) -> list[str]:
    """The arguments that the rules let an approver change."""
    approval = effect.approval
    if approval is None or approval.checked_in:
        return []
    return [name for name in effect.args if name not in approval.fixed]


def _plain(action: str, outcome: str) -> Choice:
    return Choice(action, LABELS[action], outcome)


def _resolution(item: Item, key: Key, effect: Effect, happened: bool) -> Choice:
    action, tool = "happened" if happened else "not_happened", effect.contract.tool
    own_hold = item.own.own_hold if item.own else None
    lost = happened and item.hold.kind == "result_lost"
    draft, stream = Draft(item.now, 0), Stream("", key)
    held_on = [Stream("", item.own)] if item.own else []
    decisions.draft_resolution(draft, stream, effect.id, held_on, happened, [None] * lost, "you")
    after = draft.state(stream)[effect.id]
    takes = "optional" if happened and effect.outcome != "confirmed" else ""
    if own_hold:
        label, outcome = _OF_SNAG[own_hold.kind, happened]
        outcome, takes = outcome.format(tool=tool), takes if own_hold.kind == "uncertain" else ""
    elif lost:
        label, outcome = "Supply the result", "The undo is sent, with the result given."
    elif item.hold.kind == "unsettled":
        label, outcome = "Nothing can land now", "What waits for the stray attempt goes ahead."
    elif effect.state == "quarantined" and effect.outcome:
        label = "It still stands" if happened else "It was undone"
        outcome = (
            _if_so(item, after) if happened else "Its workflow aborts. It is not undone again."
        )
    elif effect.state == "verifying":
        label = "It is gone" if happened else "It still stands"
        outcome = "It counts as undone." if happened else "It becomes residue. Nothing is sent."
    else:
        label = "I did it by hand" if effect.state == "ready" else LABELS[action]
        outcome = (_if_so if happened else _if_not)(item, after)
    return Choice(action, label, outcome, result="required" if lost else takes)


def _if_so(item: Item, after: Effect) -> str:
    tool, undo = after.contract.tool, after.contract.undo
    done = f"{tool} counts as done, and is not sent again."
    if original := item.original:
        return f"{done} So {original.contract.tool} is undone."
    if after.wanted:
        bare = all(member.startswith(BARE) for member in after.members)
        return f"{done} {'Its caller gets the result' if bare else 'Its workflow goes on'}."
    if any(member.startswith(BARE) for member in after.members):
        return f"{done} Its call was given up, but it is not undone."
    if undo and not after.erred:
        return f"{done} Its workflow was given up, so {undo.tool} is sent to undo it."
    return f"{done} Its workflow was given up and it cannot be undone, so it becomes residue."


def _if_not(item: Item, after: Effect) -> str:
    tool = after.contract.tool
    if after.state == "ready":
        if awaits_approval(after, item.now):
            return f"{tool} needs a new approval, and is then sent again."
        again = " again" if after.attempts else ""
        how = ", under a new id" if after.barred else ""
        return f"{tool} is sent{again}{how}. If it did happen, it then happens twice."
    if after.state == "dropped":
        return f"Nothing is sent, since {tool} is no longer wanted. If it did happen, it stands."
    if after.outcome == "refused":
        return f"{tool} counts as refused, and is not sent again."
    return f"{tool} counts as not having happened. It is sent once its workflow releases it."


def _aborts(item: Item) -> Iterator[Choice]:
    key, effect = item.key, item.effect
    found: dict[str, str] = {}
    members = [workflow for id, workflow in item.workflows.items() if id not in item.closed]
    for workflow in [item.own] if item.own else members:
        with suppress(Conflict):
            decisions.require_abortable(workflow)
            found[workflow.id] = f"{workflow.id} is given up. {_undoing(workflow, effect)}"
    if key and effect and not item.own:
        with suppress(Conflict):
            decisions.give_up(Draft(item.now, 0), Stream("", key), effect.id, "you")
            found[effect.id] = f"The call is given up, and {effect.contract.tool} is not sent."
    in_doubt = effect and (effect.doubts or effect.quarantined or effect.dispute)
    doubt = " This item stays until its outcome is known." if in_doubt else ""
    for target, outcome in found.items():
        suffix = f"-{digest(target)}" if len(found) > 1 else ""
        yield Choice("abort", LABELS["abort"], outcome + doubt, target, suffix=suffix)


def _undoing(workflow: Workflow, effect: Effect | None) -> str:
    pending = effect.id if effect and not effect.resolved else None
    others = {a.effect_id: a.undoable for a in workflow.asks.values() if a.effect_id != pending}
    undone = sum(others.values())
    words = [f"{_effects(undone, 'is', 'are')} undone."] * bool(undone)
    if stay := len(others) - undone:
        words.append(
            f"{_effects(stay, 'has', 'have')} no undo: what has gone out stays, as residue."
        )
    return " ".join(words) or "It has nothing else to undo."


def _effects(number: int, singular: str, plural: str) -> str:
    return f"1 effect {singular}" if number == 1 else f"{number:,} effects {plural}"
