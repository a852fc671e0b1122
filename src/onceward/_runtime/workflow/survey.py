"""Reads all that a commit depends on, directly or through other workflows."""

from typing import Any, NamedTuple

from ..._core.isolation import dependencies
from ..._core.isolation.dependencies import Fate
from ..._core.isolation.read_set import Dependency
from ..._core.workflow import outlook, outstanding
from ..._core.workflow.outlook import Outlook
from ..stream import Stream
from .run import Run


class Survey(NamedTuple):
    """The default is that of a commit which depends on nothing."""

    outlook: Outlook = Outlook()
    partners: tuple[Run, ...] = ()  # the others of its circle, only to be looked at
    fates: tuple[Fate, ...] = ()  # theirs
    pledged: tuple[str, ...] = ()  # as before any of this was read
    streams: tuple[Stream[Any], ...] = ()  # the store forgets those that nobody holds


async def survey(run: Run) -> Survey:
    pledged, found = run.workflow.pledged, _Search(run)
    while unread := found.unread():
        await run.store.refresh(unread)
    seen = outlook.of(run.id, found.fates, found.runs)
    partners = tuple(found.runs[partner.workflow.id] for partner in seen.partners)
    fates = tuple(found.fates[partner.id] for partner in partners)
    return Survey(seen, partners, fates, pledged, tuple(found.read.values()))


class _Search:
    """Follows dependencies from one commit to the next. It is whole once nothing is `unread`."""

    def __init__(self, run: Run) -> None:
        self.fates: dict[str, Fate] = {}
        self.runs = {run.id: run}
        self._run = run
        self._views: dict[tuple[str, int], Run] = {}
        self.read: dict[tuple[str, object], Stream[Any]] = {}

    def unread(self) -> list[Stream[Any]]:
        """Starts over each time, since any stream can have moved on during the last read."""
        self.fates, found = {}, [self._run]
        for run in found:
            if unread := self._new(self._premises(run)):
                return unread
            fate = dependencies.fate(run.workflow, lambda id: self._run.other(id).state, run.effect)
            self.fates[run.id], self.runs[run.id] = fate, run
            for dependency in fate.pending:
                if (other := self._view(dependency)) and other not in found:
                    found.append(other)
        members = [self.runs[id] for id in outlook.circle(self._run.id, self.fates, self.runs)]
        asked = [(id, run.key(id)) for run in members for id in run.workflow.effect_ids]
        if unread := self._new(asked):
            return unread
        due = ((run, item) for run in members for item in outstanding.unreleased(run).values())
        return self._new([("due", run.key(item.name)) for run, item in due])

    def _premises(self, run: Run) -> list[tuple[object, Stream[Any]]]:
        """Effects are read again once their workflow has ended, so that their state is final."""
        needs: list[tuple[object, Stream[Any]]] = []
        for dependency in run.workflow.depends:
            stream = run.other(dependency.on)
            ended = dependencies.has_ended(dependency, stream.state)
            ids = filter(None, (*dependency.effects, dependency.via))
            needs += [(None, stream), *(((id, stream.name, ended), run.key(id)) for id in ids)]
        return needs

    def _new(self, needs: list[tuple[Any, Stream[Any]]]) -> list[Stream[Any]]:
        """Each stream comes with what it is needed for, and is read once for that."""
        new = {(s.name, why): s for why, s in needs if (s.name, why) not in self.read}
        self.read |= new
        return list(new.values())

    def _view(self, dependency: Dependency) -> Run | None:
        """The other's run, if its commit is waiting for dependencies too."""
        run, name = self._run, (dependency.on, dependency.number)
        stream = run.other(dependency.on)
        other = stream.state
        if other.id == run.id or other.phase != "committing" or other.upheld or not other.depends:
            return None
        if name not in self._views:
            self._views[name] = Run(run.store, run.effects, stream, None)
        return self._views[name]
