"""Reads all that a commit depends on, directly or not, and tells what it is to do next."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._core.isolation import dependencies
from ..._core.isolation.dependencies import Fate
from ..._core.isolation.read_set import Dependency
from ..store import Stream
from . import outstanding
from .run import Run


class Outlook(NamedTuple):
    """The default is that of a commit which depends on nothing."""

    fates: Mapping[str, Fate] = {}  # its own, and those of the commits that it waits for
    awaited: Dependency | None = None  # the run that must move before it can
    rouse: bool = False  # that run has something to do, and may be asleep
    partners: tuple[Run, ...] = ()  # the others of its circle, only to be looked at
    ready: bool = True  # or else it is to get its approvals, and release nothing yet
    done: bool = False  # its whole circle can commit
    past_return: bool = False  # its circle has released something irreversible
    pledged: tuple[str, ...] = ()  # as before any of this was read
    streams: tuple[Stream[Any], ...] = ()  # the store forgets those that nobody holds

    def fate(self, run: Run) -> Fate:
        return self.fates.get(run.id, Fate())


async def of(run: Run) -> Outlook:
    pledged, survey = run.workflow.pledged, _Survey(run)
    while unread := survey.unread():
        await run.store.refresh(unread)
    fates, runs = survey.fates, survey.runs
    outlook = Outlook(fates, pledged=pledged, streams=tuple(survey.read.values()))
    if not (pending := fates[run.id].pending):
        return outlook

    def behind(dependency: Dependency) -> Outlook:
        is_free = dependency.on in fates and not fates[dependency.on].pending
        return outlook._replace(awaited=dependency, rouse=is_free)

    if not (circle := survey.circle()):
        return behind(pending[0])
    outlook = outlook._replace(
        partners=tuple(runs[id] for id in circle if id != run.id),
        past_return=any(outstanding.has_released_for_good(runs[id]) for id in circle),
    )
    for id in (run.id, *circle):
        if outer := next((d for d in fates[id].pending if d.on not in circle), None):
            how = outer.how if id == run.id else f"it commits together with {id}, which needs that"
            return behind(outer._replace(how=how))
    places = {id: outstanding.place(runs[id]) for id in circle}
    if places[run.id] == dependencies.UNREADY:
        return outlook._replace(ready=False)
    turn = dependencies.next_to_go(places, outlook.past_return)
    if turn is None or turn == run.id:
        return outlook._replace(done=turn is None)
    how = "they share effects by key, and commit together"
    partner = Dependency(turn, runs[turn].workflow.number, (), how, pending[0].wait)
    return outlook._replace(awaited=partner, rouse=True)


class _Survey:
    """Follows dependencies from one commit to the next. It is whole once nothing is `unread`."""

    def __init__(self, run: Run) -> None:
        self.fates: dict[str, Fate] = {}
        self.runs = {run.id: run}
        self._run = run
        self._views: dict[tuple[str, int], Run] = {}
        self.read: dict[tuple[str, object], Stream[Any]] = {}

    def circle(self) -> list[str]:
        workflows = {id: self.runs[id].workflow for id in self.fates}
        return dependencies.circle(self._run.id, self.fates, workflows)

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
        members = [self.runs[id] for id in self.circle()]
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
