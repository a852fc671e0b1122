"""One prune: survey, archive, verify the archive, and only then replace and delete.

Every change holds only if its stream still ends where the archive does, so a worker that gets
there first simply keeps it.
"""

import contextlib
import secrets
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..._bus.session import BusHost
from ..._core.errors import Error, Invalid
from ..._core.messaging.message import Forgotten
from ..._core.records.pruned import FORGOTTEN, mark, trace
from ..._core.records.types import Record
from ..brakes import BrakeSession
from . import archive, remainders, rules
from .archive import ARCHIVE, Chain
from .owner import Owner
from .plan import Plan
from .rules import KEY, MESSAGE, RECENT, RESOURCE, UNTRUSTED, WORKFLOW, Found
from .session import PruneSession
from .survey import Survey

NOUNS = {WORKFLOW: "workflows", KEY: "keys", MESSAGE: "messages"}


def _none() -> dict[str, int]:
    return dict.fromkeys(NOUNS.values(), 0)


@dataclass
class Totals:
    dry_run: bool
    archive: str | None = None
    records: int = 0  # that went from the ledger to the archive
    pruned: dict[str, int] = field(default_factory=_none)
    forgotten: dict[str, int] = field(default_factory=_none)
    resources: int = 0  # whose records were replaced; they are never forgotten
    leases: int = 0
    left: dict[str, int] = field(default_factory=dict)  # streams, by the reason

    def count_pruned(self, kind: str, streams: int) -> None:
        if kind == RESOURCE:
            self.resources += streams
        else:
            self.pruned[NOUNS[kind]] += streams


def prune(
    host: BusHost,
    folder: Path | None,
    older_than: float,
    forget_after: float | None = None,
    progress: Callable[[str], None] = lambda _: None,
    archived: Callable[[Path], None] = lambda _: None,
) -> Totals:
    """With no `folder` it only counts. `archived` is called before anything is deleted."""
    now = PruneSession(host).now().wait()
    with contextlib.closing(Owner(host.url)) as owner, contextlib.closing(Plan()) as plan:
        try:
            pruning = _Prune(host, owner, plan, now, older_than, forget_after, progress)
            return pruning.run(folder, archived)
        except sqlite3.OperationalError as error:
            raise Error(
                f"Stopped, as a temporary file failed: {error}. Nothing is lost."
            ) from error


class _Prune:
    def __init__(
        self,
        host: BusHost,
        owner: Owner,
        plan: Plan,
        now: float,
        older_than: float,
        forget_after: float | None,
        progress: Callable[[str], None],
    ) -> None:
        self._session, self._brakes = PruneSession(host), BrakeSession(host)
        self._ledger_id = self._session.ledger_id().wait()
        self._owner = owner
        self._plan = plan
        self._forget_after = forget_after
        self._progress = progress
        self._now = now
        self._cutoff = self._now - older_than
        self._name = _archive_name(now)
        self._left: Counter[str] = Counter()
        self._survey = Survey(self._session, owner, plan, self._cutoff, now, progress)

    def run(self, folder: Path | None, archived: Callable[[Path], None]) -> Totals:
        totals = Totals(dry_run=folder is None)
        self._owner.require_rights("prune")
        self._brakes.require_no_quarantine("pruned")
        self._find_what_stays()
        chosen = self._chosen()
        if folder is None:
            for found in (found for page in chosen for found in page):
                kind = found.name.partition(":")[0] + ":"
                totals.records += 0 if found.bare else found.stored
                totals.count_pruned(kind, not found.bare)
                if self._may_forget(found):
                    totals.forgotten[NOUNS[kind]] += 1
        elif first := next(chosen, None):
            self._owner.outwait_appends()
            totals.archive = str(path := folder / f"{self._name}{archive.SUFFIX}")
            self._archive(path, first, chosen)
            archived(path)
            # Workflows first, so that the effects of one which has moved on stay with it.
            for kind in (WORKFLOW, KEY, MESSAGE, RESOURCE):
                self._replace(kind, totals)
            for kind in (KEY, MESSAGE, WORKFLOW) if self._forget_after is not None else ():
                self._forget(kind, totals)
        self._brakes.require_no_quarantine("pruned")
        totals.leases = self._owner.drop_leases(self._cutoff, really=folder is not None)
        totals.left = dict(self._left.most_common())
        return totals

    def _find_what_stays(self) -> None:
        self._survey.take(self._mind)
        for kind in (RESOURCE, "series:", "lane:") if self._forget_after is not None else ():
            for names in self._session.names(kind):
                for found in self._survey.read(names, "Looking for what must be remembered"):
                    self._mind(found)

    def _mind(self, found: Found) -> None:
        """For a stream that is going to be there afterwards."""
        if self._forget_after is not None:
            self._plan.remember(rules.mentions(found.state))

    def _may_forget(self, found: Found) -> bool:
        if self._forget_after is None or self._plan.is_remembered(found.name):
            return False
        return rules.may_forget(found, self._now, self._forget_after)

    def _chosen(self) -> Iterator[list[Found]]:
        """Keys first, since a workflow is remembered for as long as any of its keys."""
        for kind in (KEY, MESSAGE, WORKFLOW, RESOURCE):
            for names in self._session.names(kind):
                chosen = []
                for found in self._survey.read(names, "Archiving"):
                    why = self._survey.objection(found, {})
                    goes = not why and self._may_forget(found)
                    if not goes:
                        self._mind(found)
                    if why and (why == UNTRUSTED or not found.bare):
                        self._left[why] += 1
                    elif goes or not (why or found.bare):
                        chosen.append(found)
                if chosen:
                    yield chosen

    def _archive(self, path: Path, first: list[Found], rest: Iterator[list[Found]]) -> None:
        session = self._session
        with archive.writing(path, self._ledger_id) as draft:
            page: list[Found] | None = first
            while page:
                self._plan.hide(session.nearby_secrets([f for f in page if not f.bare]).wait())
                for envelope in self._owner.envelopes({found.name: found.head for found in page}):
                    draft.add(envelope)
                page = next(rest, None)
            draft.seal(session.seal_apart(ARCHIVE.name, draft.sum.record, self._now).wait())
            reader = archive.Reader(draft.path, session)
            try:
                for chain in reader.chains():
                    self._plan.note(chain)
                    if not reader.streams % 100:
                        self._progress(f"Verifying the archive ({reader.streams:,} streams)")
            except Invalid as error:
                raise Invalid(f"Nothing was deleted, as the archive failed: {error}") from error

    def _unmoved(self, kind: str, forgetting: bool) -> Iterator[list[tuple[Found, str]]]:
        """Pages of the archived streams that nothing speaks for now, with their marks."""
        for archived in self._plan.archived(kind):
            page, unmoved = (
                self._survey.read(list(archived), "Forgetting" if forgetting else "Pruning"),
                [],
            )
            effects = self._survey.effects(page)
            for found in page:
                head, marks = archived[found.name]
                if why := self._survey.objection(found, effects) if found.head == head else RECENT:
                    self._spare(found, why, counted=not (forgetting or found.bare))
                else:
                    unmoved.append((found, marks))
            self._brakes.require_no_quarantine("pruned")
            yield unmoved

    def _spare(self, found: Found, why: str, counted: bool = True) -> None:
        """For a stream that was archived, and stays after all."""
        if counted:
            self._left[why] += 1
        self._survey.leave(found, why)
        self._mind(found)

    def _replace(self, kind: str, totals: Totals) -> None:
        ledger_id, nearby = self._ledger_id, self._plan.nearby
        for page in self._unmoved(kind, forgetting=False):
            due = [(found, marks) for found, marks in page if not found.bare]
            records = [
                (found, remainders.record(found, marks, ledger_id, self._name, nearby(found.name)))
                for found, marks in due
            ]
            heads, appended = {}, self._session.append(records).wait()
            for (found, marks), head in zip(due, appended, strict=True):
                if head:
                    heads[found.name] = head
                    self._plan.note(Chain(found.name, head, marks + mark(head.seal)))
                else:
                    self._spare(found, RECENT)
            totals.records += self._owner.delete_behind(heads)
            totals.count_pruned(kind, len(heads))

    def _forget(self, kind: str, totals: Totals) -> None:
        for page in self._unmoved(kind, forgetting=True):
            due = [(f, marks) for f, marks in page if f.bare and self._may_forget(f)]
            gone: set[str] = set()
            if due:
                listed = {"archive": self._name, "streams": {trace(f.name): m for f, m in due}}
                stream = Found(FORGOTTEN + secrets.token_hex(8), Forgotten())
                if self._session.append([(stream, Record("forgotten", "", listed))]).wait()[0]:
                    gone = self._owner.forget({found.name: found.head for found, _ in due})
            for found, _ in page:
                if found.name not in gone:
                    self._mind(found)
            totals.forgotten[NOUNS[kind]] += len(gone)


def _archive_name(now: float) -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(now))}-{secrets.token_hex(3)}"
