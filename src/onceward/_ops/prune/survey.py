"""Finds the streams that must stay as they are: unfinished work, and all that it needs."""

from collections.abc import Callable, Iterable

from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.records.identity import effect_stream
from ..._core.workflow.state import Workflow
from . import rules
from .owner import Owner
from .plan import Plan
from .rules import MESSAGE, NEEDED, UNFINISHED, UNTRUSTED, WORKFLOW, Found
from .session import PruneSession


class Survey:
    """What has changed since `cutoff` stays too."""

    def __init__(
        self,
        session: PruneSession,
        owner: Owner,
        plan: Plan,
        cutoff: float,
        now: float,
        progress: Callable[[str], None],
    ) -> None:
        self._session, self._owner, self._plan = session, owner, plan
        self._cutoff, self._now = cutoff, now
        self._progress = progress
        self._seen = 0

    def read(self, names: list[str], doing: str) -> list[Found]:
        self._seen += len(names)
        self._progress(f"{doing} ({self._seen:,} streams read)")
        page, firsts = list(self._session.streams(names)), self._owner.firsts(names)
        return [found._replace(first=firsts[found.name] or 0) for found in page]

    def effects(self, page: Iterable[Found]) -> dict[str, Effect | None]:
        """Those that the workflows among these have asked for. None if it cannot be trusted."""
        workflows = (f.state for f in page if isinstance(f.state, Workflow) and not f.bare)
        wanted: dict[str, list[str]] = {}
        for id in (id for workflow in workflows for id in rules.effect_ids(workflow)):
            wanted.setdefault(effect_stream(id), []).append(id)
        keys = self._session.streams(wanted)
        return {id: None if k.fault else k.state.find(id) for k in keys for id in wanted[k.name]}

    def objection(self, found: Found, effects: dict[str, Effect | None]) -> str | None:
        if why := rules.objection(found, self._cutoff, self._now):
            return why
        if isinstance(found.state, Key):
            whys = map(self._plan.why_left, rules.members(found.state))
            if any(why in (UNTRUSTED, UNFINISHED) for why in whys):
                return NEEDED
        elif isinstance(found.state, Workflow) and not found.bare:
            for id in filter(effects.__contains__, rules.effect_ids(found.state)):
                effect = effects[id]
                if why := rules.trouble(effect, self._cutoff) if effect else UNTRUSTED:
                    return why
        return self._plan.why_left(found.name)

    def leave(self, found: Found, why: str) -> None:
        self._plan.leave(found.name, why)
        self._plan.need(rules.needs(found.state), NEEDED)

    def take(self, each: Callable[[Found], None] = lambda _: None) -> None:
        """Goes through the workflows and messages, and shows them to `each`."""
        for kind in (WORKFLOW, MESSAGE):
            for names in self._session.names(kind):
                page = self.read(names, "Looking for unfinished work")
                old = (f for f in page if not rules.objection(f, self._cutoff, self._now))
                effects = self.effects(old)
                for found in page:
                    if why := self.objection(found, effects):
                        self.leave(found, why)
                    each(found)
        while names := self._plan.unfollowed():
            for found in self.read(names, "Following what that needs"):
                self.leave(found, NEEDED)
