"""The effects and workflows in a stream as they may be shown, and the values that find them.

The index and the check of a hit both take their values from here, after masking. So neither can
tell anything that a page would not show.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..._core.dedup.dedup import is_business_key
from ..._core.effect import steps
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.records.identity import is_stand_in
from ..._core.records.masking import MASKS
from ..._core.records.types import Json, Now
from ..._core.safety import holds, secrets
from ..._core.safety.secrets import Secrets
from ..._core.workflow import awaited
from ..._core.workflow.awaited import Awaited, Wait
from ..._core.workflow.state import Workflow
from . import terms
from .found import Match

IN_ONE_TURN = 500  # values


class Subject(NamedTuple):
    """One generation of a key, or one workflow with all its runs."""

    summary: Match
    data: list[tuple[str, Json]]  # by place, what identifies it first
    hidden: Secrets

    async def terms(self) -> AsyncGenerator[tuple[str, str], None]:
        """Each with its place. It gives way, since this loop also sends and renews the lease."""
        # Masking minds case and spelling, and a term does not.
        barred = {"", *map(terms.of, self.hidden.values)}
        leaves = (leaf for item in self.data for leaf in terms.leaves(*item))
        for number, (place, value) in enumerate(leaves):
            if number % IN_ONE_TURN == 0:
                await asyncio.sleep(0)
            if isinstance(value, str) and (MASKS.search(value) or is_stand_in(value)):
                continue
            if (term := terms.of(value)) not in barred:
                yield place, term


def of_key(key: Key, now: Now) -> list[Subject]:
    """Newest first. The key must be informed of the secrets nearby."""
    held = {
        effect.id.removesuffix("u")
        for effect, step in steps.plan(key, now)
        if steps.held_at(effect, step) <= now.latest
    }
    return [_of_effect(key, e, e.id in held) for e in reversed(key.effects.values())]


def _of_effect(key: Key, effect: Effect, held: bool) -> Subject:
    hidden, shown = secrets.of(effect), secrets.shown(effect)
    name = holds.shown_key(effect)
    askers = dict.fromkeys((effect.sender, *effect.members))
    workflows = tuple(id for id in askers if not id.startswith(BARE))
    state = "held" if held else effect.state if workflows else awaited.call_state(effect)
    known = (effect.contract.tool, name, effect.tenant, shown.args, workflows)
    summary = Match("effect", key.app, effect.id, state, holds.moment(effect.created), *known)
    summary = replace(summary, waits=awaited.turns([effect]))
    conversations = (name for name, id, _ in key.conversations if id == effect.id)
    data = [
        *_keys(name),
        ("tenant", effect.tenant),
        *(("conversation", hidden.text(name)) for name in conversations),
        ("args", shown.args),
        ("result", shown.result),
        ("undo.result", shown.undo and shown.undo.result),
        ("args before the correction", shown.approval and shown.approval.replaced),
        *(("reported result", report.result) for report in shown.reports),
    ]
    return Subject(summary, data, hidden)


def of_workflow(
    runs: list[Workflow], hidden: Secrets, own: Awaited, waits: tuple[Wait, ...]
) -> Subject:
    """`runs` are oldest first, and `hidden` has the secrets of all of them and of those nearby."""
    last, *earlier = (secrets.shown_workflow(run, hidden) for run in reversed(runs))
    name, state = hidden.value(last.key), "held" if last.blocked else own.phase(waits)
    known = (last.name, name, last.tenant, last.args, (last.parent,) if last.parent else ())
    untaken = awaited.masked_signals(own.untaken(), hidden)
    started = untaken[0].sent if last.phase == "new" else holds.moment(last.born)
    summary = Match(
        *("workflow", last.app, last.id, state, started, *known),
        waits=awaited.masked_waits(waits, hidden),
        signals=untaken,
        version=awaited.version(last),
    )
    id = hidden.text(last.id)
    data = [("id", id), *_keys(name if last.name else id), ("tenant", last.tenant), *_of_run(last)]
    for run in earlier:
        data += ((f"run {run.number}: {place}", value) for place, value in _of_run(run))
    taken = [*own.taken(), *(signal for run in earlier for signal in Awaited(run, run).taken())]
    for signal in (*untaken, *awaited.masked_signals(taken, hidden)):
        data += ((f"signal {signal.name}: {place}", part) for place, part in _keys(signal.key))
        data.append((f"signal {signal.name}: payload", signal.payload))
    return Subject(summary, data, hidden)


def _of_run(run: Workflow) -> Iterator[tuple[str, Json]]:
    yield "args", run.args
    yield "result", run.result
    for slot, item in run.staged.items():
        if slot not in run.asks:  # it has no stream of its own yet
            key = item.request.key if is_business_key(item.request.key) else None
            yield from ((f"staged {place}", part) for place, part in _keys(key))
            yield "staged args", item.request.args


def _keys(key: str | None) -> Iterable[tuple[str, Json]]:
    return [("key", part) for part in terms.key_parts(key)] if key else ()
