"""Which streams may be pruned or forgotten, and which others they need."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._core.dedup.call_bindings import CallBindings
from ..._core.dedup.series import Series
from ..._core.effect import steps
from ..._core.effect.contract import BUILT_IN_PREFIX, Contract
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.isolation.resource import Resource
from ..._core.messaging.message import Lane, Message, message_stream
from ..._core.records.identity import effect_stream, workflow_stream
from ..._core.records.types import Head
from ..._core.workflow.state import Workflow

WORKFLOW, KEY, MESSAGE, RESOURCE = "workflow:", "effect:", "message:", "resource:"
MOST_GENERATIONS = 1000  # that one remainder holds
QUIET = 300.0  # after so long a resource's records may go: its remainder says all that they do

# Why a stream is left as it is.
UNTRUSTED, UNFINISHED, UNSETTLED = "bad_seal", "unfinished", "unsettled"
RESIDUE, RECENT, NEEDED, LONG = "residue", "recent", "needed", "too_long"


class Found(NamedTuple):
    """A stream, as far as it verifies."""

    name: str
    state: Any
    head: Head = Head()
    changed: float = 0.0  # when its last record was written, not counting a remainder
    fault: str | None = None
    first: int = 0  # the place of the earliest record that the ledger has

    @property
    def stored(self) -> int:
        return self.head.log_id - self.first + 1

    @property
    def bare(self) -> bool:
        """Whether nothing is left of it but a remainder."""
        return self.first > 1 and self.stored == 1


def objection(found: Found, cutoff: float, now: float) -> str | None:
    """Why a stream must stay as it is, for all that it says itself."""
    state = found.state
    if found.fault or not found.head.log_id:
        return UNTRUSTED
    if isinstance(state, Resource):
        return RECENT if found.changed > max(cutoff, now - QUIET) else None
    if isinstance(state, Key):
        if why := next(filter(None, (trouble(e, cutoff) for e in state.effects.values())), None):
            return why
        if len(state.effects) > MOST_GENERATIONS:
            return LONG
    elif not state.finished:
        return UNFINISHED
    if state.waiters:
        return NEEDED
    return RECENT if found.changed > cutoff else None


def trouble(effect: Effect, cutoff: float) -> str | None:
    """Why an effect may yet need somebody, or something."""
    if effect.busy:
        return UNFINISHED
    if (effect.is_residue or effect.state == "uncertain") and not effect.accepted_by:
        return RESIDUE
    settled = steps.frees_resource_at(effect)
    return UNSETTLED if settled is None or settled > cutoff else None


def effect_ids(workflow: Workflow) -> list[str]:
    """A nested workflow has asked for none itself, but may name residue."""
    return [*workflow.effect_ids, *(item["effect_id"] for item in workflow.residue)]


def needs(state: Any) -> Iterator[str]:
    """The streams that stay as they are for as long as the one with this state does."""
    if isinstance(state, Message) and state.after and (state.decided_by or not state.finished):
        yield message_stream(state.after)
    if not isinstance(state, Workflow) or state.pruned:
        return
    effects: list[str | None] = [*effect_ids(state), state.waits_for]
    others = [state.parent, *(part.id for part in state.parts.all.values())]
    if not state.finished:
        yield from (message_stream(wait.reply) for wait in state.waits.all.values() if wait.reply)
        effects += (item.name for item in state.staged.values())
        effects += (id for on in state.depends for id in (*on.effects, on.via))
        others += (*(on.on for on in state.depends), *(id for id, _ in state.behind))
    yield from map(effect_stream, filter(None, effects))
    yield from (workflow_stream(state.app, id) for id in others if id)


def members(key: Key) -> Iterator[str]:
    """The streams of the workflows that have a share in one of its effects."""
    ids = (id for effect in key.effects.values() for id in effect.members)
    return (workflow_stream(key.app, id) for id in ids if not id.startswith(BARE))


def mentions(state: Any) -> Iterator[str]:
    """The streams that may be pruned, but not forgotten, while the one with this state is there."""
    if isinstance(state, Key):
        # A workflow that ran anew under a forgotten id could give up the first one's share.
        yield from members(state)
    elif isinstance(state, Resource):
        claims = state.holders.values()
        yield from (effect_stream(id) for claim in claims for id in (*claim.wrote, *claim.lingers))
    elif isinstance(state, Series):
        yield from map(effect_stream, (*state.writes, *(id for _, id, _ in state.left)))
    elif isinstance(state, CallBindings):
        yield from (effect_stream(mention.effect_id) for mention in state.mentions)
    elif isinstance(state, Lane) and state.last:
        yield message_stream(state.last)
    elif isinstance(state, Message) and state.after and state.decided_by:
        yield message_stream(state.after)


def may_forget(found: Found, now: float, age: float) -> bool:
    """A forgotten key sends its first id again, so the provider must have forgotten that too."""
    if isinstance(found.state, Resource):
        return False  # a workflow that has read from it compares its count of writes
    effects = found.state.effects.values() if isinstance(found.state, Key) else ()
    return found.changed + max([age, *map(_remembered_for, effects)]) <= now


def _remembered_for(effect: Effect) -> float:
    if effect.key is None and effect.sender.startswith(BARE):
        return math.inf  # workers keep such streams in memory, and would take one's end for a loss
    contracts = (effect.contract, effect.undo.contract if effect.undo else None)
    return max(map(_window, filter(None, contracts)))


def _window(contract: Contract) -> float:
    if contract.tool.startswith(BUILT_IN_PREFIX):
        return 0.0
    if contract.void or (contract.lookup and not contract.retained_for):
        return math.inf
    longest = max(contract.dedupes_for or 0.0, contract.retained_for or 0.0)
    return longest + (contract.settles_in or 0.0)
