"""Finds the secrets that an effect or a workflow may repeat, though it was not given them.

A provider that was sent a password can quote it in any later result or error, and a workflow can
hand that on. The value is marked only where it was first passed, in another stream. So whatever
shows an effect or a workflow takes its state from `Nearby.informed`, and then masks it with the
functions of `_core.secrets`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from ..._core.effect.contract import SIGNAL
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.records.identity import Request, effect_id_in, key_text, workflow_stream
from ..._core.records.types import Head
from ..._core.safety import secrets
from ..._core.safety.secrets import Secrets
from ..._core.workflow import runs
from ..._core.workflow.outcome import END_OF
from ..._core.workflow.state import Workflow
from ..._core.workflow.waits import Signal
from ..effect.stream_names import Names
from ..store import Store
from ..stream import Stream

S = TypeVar("S", Key, Workflow)

MOST_SHARERS = 50  # of an effect, whose secrets are looked for
MOST_STEPS = 4  # from workflow to workflow, the first included


class _Known(NamedTuple):
    """Of all the runs of one workflow."""

    values: frozenset[str]
    links: frozenset[str]  # its parent, its nested workflows, and those that it has values from


class Nearby:
    """It remembers what it has read, so make one for each page or command."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, _Known] = {}
        self._around: dict[str, Secrets] = {}

    async def read(self, states: Iterable[object]) -> None:
        """Reads for all these keys and workflows at once, which saves `informed` its queries."""
        names = {name for state in states for name in _workflows(state)} - self._around.keys()
        edge, reached = names, set(names)
        for _ in range(MOST_STEPS):
            await self._load(sorted(edge - self._known.keys()))
            edge = self._linked(edge) - reached
            reached |= edge
        for name in names:
            self._around[name] = self._gather(name)

    async def informed(self, state: S) -> S:
        """The state for showing: `secrets.of` gives the nearby secrets for it and its effects."""
        await self.read([state])
        if isinstance(state, Workflow):
            return secrets.beside(state, self._of(_workflows(state)))
        twin = state.copy()
        for id, effect in state.effects.items():
            twin.effects[id] = secrets.beside(effect, self._of(_sharers(state.app, effect)))
        twin.latest = state.latest and twin.effects[state.latest.id]
        return twin

    def _of(self, names: Iterable[str]) -> Secrets:
        found = secrets.NONE
        for name in names:
            found |= self._around[name]
        return found

    def _linked(self, names: Iterable[str]) -> set[str]:
        return {link for name in names for link in self._known[name].links}

    def _gather(self, name: str) -> Secrets:
        reached = {name}
        for _ in range(MOST_STEPS - 1):
            reached |= self._linked(reached)
        return Secrets(value for one in reached for value in self._known[one].values)

    async def _load(self, names: list[str]) -> None:
        streams = [self._store.workflow(name) for name in names]
        await self._store.read(streams)
        found = await all_runs(self._store, streams)
        asked = {name: [id for run in found[name] for id in run.effect_ids] for name in names}
        keys = {id: self._store.key(id) for ids in asked.values() for id in ids}
        sent = {name: list(self._signals(found[name])) for name in names}
        await self._store.read({*keys.values(), *(k for some in sent.values() for _, k in some)})
        for name in names:
            effects = [effect for id in asked[name] if (effect := keys[id].state.find(id))]
            signals = [(s, e) for s, key in sent[name] for e in key.state.effects.values()]
            self._known[name] = _known(found[name], effects, signals)

    def _signals(self, found: list[Workflow]) -> Iterator[tuple[Signal, Stream[Key]]]:
        """Each with the stream that has its effect, if another workflow has sent it."""
        app, id = found[-1].app, found[-1].id
        taken = (wait.signal for run in found for wait in run.waits.all.values() if wait.signal)
        for signal in (s for s in (*taken, *found[-1].waits.untaken) if s.by == app):
            key = key_text(SIGNAL.tool, [signal.to or id, signal.name, signal.key])
            keyed = Names(app, self._store).of(Request(SIGNAL, key, {}, ()))
            for name in filter(None, (keyed, effect_id_in(signal.key))):
                yield signal, self._store.key(name)


async def all_runs(store: Store, streams: Iterable[Stream[Workflow]]) -> dict[str, list[Workflow]]:
    """By stream, oldest first. The last is the stream's state as it was last read."""
    last = {stream.name: stream.state for stream in streams}
    retried = {name: Head() for name, state in last.items() if state.number > 1}
    tails = await store.ledger.read(retried) if retried else {}
    return {
        name: [*(runs.earlier(tails[name].facts, state.number) if name in tails else ()), state]
        for name, state in last.items()
    }


def _known(
    found: list[Workflow], effects: list[Effect], signals: list[tuple[Signal, Effect]]
) -> _Known:
    staged = (item.request for run in found for item in run.staged.values())
    marked: list[secrets.Marked] = [*found, *staged, *effects]
    ids = [run.parent for run in found]
    ids += (part.id for run in found for part in run.parts.all.values())
    steps = (value for run in found for value in run.steps.values() if isinstance(value, dict))
    ids += (id for value in steps if isinstance(id := value.get(END_OF), str))
    ids += (effect.sender for effect in (*effects, *(effect for _, effect in signals)))
    # An effect that was pruned has lost its payload, and still says whether that held a secret.
    sent = (secrets.in_args({"payload": s.payload}, e.contract.secret) for s, e in signals)
    values = frozenset(v for some in (*map(secrets.of, marked), *sent) for v in some.values)
    return _Known(values, frozenset(_streams(found[-1].app, ids)))


def _workflows(state: object) -> list[str]:
    """The streams from which the search starts."""
    if isinstance(state, Key):
        return [name for effect in state.effects.values() for name in _sharers(state.app, effect)]
    return _streams(state.app, [state.id]) if isinstance(state, Workflow) else []


def _sharers(app: str, effect: Effect) -> list[str]:
    """One that has aborted is no longer a member, though it may have sent the effect."""
    return _streams(app, (effect.sender, *effect.members))[:MOST_SHARERS]


def _streams(app: str, ids: Iterable[str | None]) -> list[str]:
    own = (id for id in dict.fromkeys(ids) if id and not id.startswith(BARE))
    return [workflow_stream(app, id) for id in own]
