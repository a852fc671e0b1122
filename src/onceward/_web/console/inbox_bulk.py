"""One choice for many items. A review fixes each item in one version, and only those are decided.

The server keeps the review, so the form that confirms it is small however many items it has.

A choice covers only the items that offer it in the same words. "It happened" also leaves out an
effect of which no request is known to have left. "Approve" leaves out an item whose arguments were
edited, and "Approve as corrected" takes only those.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..._core.errors import Conflict, Error
from ..._ledger.inbox import Place
from ..._ops.progress import Trail
from . import inbox_forms as forms
from . import render
from .actions import Actions, Outcome
from .briefing_choices import LABELS, Choice
from .frame import Visit
from .inbox_items import Filter, Item

log = logging.getLogger("onceward")

MOST_ROWS = 10_000
MOST_SHOWN = 8 << 20  # characters
READ_AT_ONCE = 100
DECIDED_AT_ONCE = 25

# A choice covers only the items that offer it in these very words. One action has other meanings
# elsewhere, as "it happened" has for what was never sent.
CHOICES = {
    **LABELS,
    "retry": "Try it again",
    "discard": "Discard",
    "stands": "It still stands",
    "undone": "It was undone",
    "gone": "It is gone",
    "settled": "Nothing can land now",
    "keep": "Keep it",
}
_DOUBT = "The ledger did not answer. Look at this item before you decide it again."


@dataclass(slots=True)
class Row:
    """A decision on one item, as little as it takes to show it. All but `entry` is masked."""

    entry: forms.Activity
    state: Literal["ready", "recorded", "left out", "unknown"]
    text: str  # what it causes, or why it is left out
    title: str
    facts: Sequence[str] = ()
    label: str = ""
    said: Sequence[str] = ()
    trail: Trail | None = None

    @classmethod
    def of(cls, entry: forms.Activity, outcome: Outcome) -> "Row":
        told, choice = outcome.item, outcome.choice
        title = told.title if told else entry.token.effect_id or entry.token.stream
        facts = told.facts if told else []
        if not (told and choice):
            return cls(entry, "left out", outcome.refusal, title, facts)
        if choice.action in ("approve", "correct") and not outcome.trail:
            show = render.templates.filters["json"]
            whole = (f"{name}={show(value, indent=None)}" for name, value in told.values)
            facts = [*whole, *told.context]
        state: Literal["ready", "recorded"] = "recorded" if outcome.trail else "ready"
        said = outcome.said
        return cls(entry, state, choice.outcome, title, facts, choice.label, said, outcome.trail)


@dataclass(slots=True)
class Review:
    choice: str
    back: str
    rows: list[Row] = field(default_factory=list)
    shown: int = 0  # characters
    is_cut: bool = False  # more items match than it has room for
    task: asyncio.Task[None] | None = None  # once it is confirmed
    id: str = field(default_factory=secrets.token_urlsafe)

    @property
    def label(self) -> str:
        return CHOICES[self.choice]

    def count(self, state: str) -> int:
        return sum(row.state == state for row in self.rows)

    def groups(self) -> list[tuple[str, str, list[Row]]]:
        """The rows that are alike in state and text, the exceptions first."""
        found: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(self.rows, key=lambda row: row.state in ("ready", "recorded")):
            found.setdefault((row.state, row.text), []).append(row)
        return [(state, text, rows) for (state, text), rows in found.items()]

    def pick(self, item: Item, offered: list[Choice]) -> Choice:
        effect = item.effect
        is_sent = effect and (effect.dispute or any(a.may_have_acted for a in effect.attempts))
        if self.choice == "happened" and effect and not is_sent:
            raise Conflict("No request is known to have left, so it is not marked as done in bulk.")
        found = [choice for choice in offered if choice.label == self.label]
        if len(found) == 1:
            return found[0]
        others = ", ".join(dict.fromkeys(f"“{choice.label}”" for choice in offered)) or "none"
        if found:
            raise Conflict("Several workflows share it. Open it to choose one of them.")
        raise Conflict(f"That choice is not open for this item. Its choices are: {others}.")

    async def add(self, actions: Actions, item: Item | None, entry: forms.Activity) -> None:
        if len(self.rows) >= MOST_ROWS or self.shown >= MOST_SHOWN:
            self.is_cut = True
            return
        self.rows.append(row := Row.of(entry, await actions.preview(item, entry, self.pick)))
        self.shown += sum(map(len, (row.title, *row.facts, *row.said)))


async def add_ticked(visit: Visit, review: Review, ticked: Sequence[forms.Activity]) -> None:
    actions = Actions(visit)
    for start in range(0, len(ticked), READ_AT_ONCE):
        entries = ticked[start : start + READ_AT_ONCE]
        items = await actions.find(entry.token for entry in entries)
        for entry in entries:
            await review.add(actions, items.get(entry.token.name), entry)


async def add_matching(
    visit: Visit, review: Review, chosen: Filter, id: str, kept: Mapping[str, forms.Activity]
) -> None:
    """Each with what has been typed for it."""
    actions, session = Actions(visit), visit.view.inbox()
    piles = list(filter(chosen.admits, await session.piles()))
    after: Place | None = Place()
    names: set[str] = set()  # an item that moves on meanwhile can come up again
    while after and not review.is_cut:
        items, after = await session.search(id, piles, after, READ_AT_ONCE)
        for item in items:
            if (token := forms.Token.of(item)).name not in names:
                names.add(token.name)
                typed = kept[token.name].typed if token.name in kept else {}
                await review.add(actions, item, forms.Activity(token, False, typed))


async def carry_out(visit: Visit, review: Review, note: str, done: Callable[[Row], None]) -> None:
    """Decides each row that is ready apart. `note` is the reason of those that have none."""
    ready = [row for row in review.rows if row.state == "ready"]
    why, limits = "It was not tried, since the ledger did not answer.", visit.operator.limits
    try:
        for start in range(0, len(ready), DECIDED_AT_ONCE):
            session = visit.console.sessions.find(visit.session.token)
            if not (session and session.operator.may_act and session.operator.limits == limits):
                why = "It was not tried, since your session or your role had ended."
                break
            rows = ready[start : start + DECIDED_AT_ONCE]
            await _decide(visit, review, rows, note)
            for row in rows:
                done(row)
            if any(row.state == "unknown" for row in rows):
                break
    except Error as error:  # those before it are decided, which the operator must learn
        log.warning("A decision in bulk was cut short: %s", error)
    finally:
        for row in ready:
            if row.state == "ready":
                row.state, row.text = "left out", why


async def _decide(visit: Visit, review: Review, rows: list[Row], note: str) -> None:
    actions = Actions(visit)
    items = await actions.find(row.entry.token for row in rows)

    async def one(row: Row) -> None:
        entry = row.entry._replace(typed={"note": note, **row.entry.typed})
        item = items.get(entry.token.name)
        try:
            outcome = await actions.take(item, entry, review.pick)
        except Exception as error:
            log.warning("A decision in bulk has no known outcome: %r", error)
            row.state, row.text = "unknown", _DOUBT
            return
        row.state = "recorded" if outcome.choice else "left out"
        row.text = outcome.choice.outcome if outcome.choice else outcome.refusal
        row.said, row.trail = outcome.said, outcome.trail

    await asyncio.gather(*map(one, rows))
