"""One erasure: search, see what open work needs, put it on record, and then replace and delete.

The streams are read before the survey, and each is replaced only if it still ends there. So work
that has come to need one is either in the survey, or has moved it on.
"""

import contextlib
import itertools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._bus.session import BusHost
from ..._core.effect.key import Key
from ..._core.isolation.resource import Resource
from ..._core.messaging.message import Message
from ..._core.records.identity import is_nameless
from ..._core.records.types import Record
from ..._core.safety.authorship import require_name
from ..._core.safety.erasure import ERASURE, Erasure
from ..._core.workflow.state import Workflow
from ..._ledger.seals import stream_of
from ..brakes import BrakeSession
from ..prune import archive
from ..prune.owner import Owner
from ..prune.plan import PAGE, Plan
from ..prune.rules import KEY, MESSAGE, RECENT, RESOURCE, UNFINISHED, UNTRUSTED, WORKFLOW, Found
from ..prune.session import PruneSession
from ..prune.survey import Survey
from .remainders import Eraser
from .search import MOST_WORDS, Search
from .text import Role, Text

KEPT, UNVERIFIED = "kept", "unverified"  # more reasons for which something is left

# Workflows first, so that the effects of one which has moved on stay with it.
_KINDS = {WORKFLOW: "workflow", KEY: "effect", MESSAGE: "message", RESOURCE: "resource"}


@dataclass(frozen=True)
class Item:
    kind: str
    id: str
    app: str | None = None
    tool: str | None = None  # or the workflow's function, or the message's destination
    whole: bool = True  # or else it is somebody else's, and only mentions them
    why: str | None = None  # it is left


@dataclass
class Report:
    applied: bool
    erasure: str | None = None
    erased: list[Item] = field(default_factory=list)
    left: list[Item] = field(default_factory=list)
    archives: dict[str, int] = field(default_factory=dict)  # the streams that go from each
    other_archives: list[str] = field(default_factory=list)  # which it was not given
    longer_words: list[str] = field(default_factory=list)
    unreadable: int = 0  # streams that do not verify, whether or not they have the text


def erase(
    host: BusHost,
    typed: str,
    files: Sequence[Path],
    by: str | None,
    progress: Callable[[str], None],
) -> Report:
    """With nobody's name, it only reports."""
    text = Text(typed)
    if by is not None:
        require_name(by)
    with contextlib.closing(Owner(host.url)) as owner, contextlib.closing(Plan()) as plan:
        owner.require_rights("erase")
        return _Erasing(host, text, owner, plan, progress).run(files, by)


class _Erasing:
    def __init__(
        self, host: BusHost, text: Text, owner: Owner, plan: Plan, progress: Callable[[str], None]
    ) -> None:
        self._session, self._brakes = PruneSession(host), BrakeSession(host)
        self._text, self._owner = text, owner
        self._search = Search(text, self._session, owner, progress)
        self._survey = Survey(self._session, owner, plan, math.inf, math.inf, progress)
        self._ledger_id = self._session.ledger_id().wait()
        self._payloads = self._session.payloads().wait()

    def run(self, files: Sequence[Path], by: str | None) -> Report:
        report, search = Report(by is not None), self._search
        self._brakes.require_no_quarantine("erased")
        cut_short = self._cut_short()
        search.run(files, (name for found in cut_short for name in found.state.streams))
        streams = [found for page in self._pages(sorted(search.roles)) for found in page]

        def count(found: Found) -> None:
            report.unreadable += bool(found.fault)

        self._survey.take(count)
        streams = [found for found in streams if found.head.log_id or found.fault]
        due = {file: self._due_in(file) for file in files}
        report.archives = {str(file): len(names) for file, names in due.items()}
        report.other_archives = sorted(search.archives - {file.stem for file in files})
        report.longer_words = list(search.longer_words)[:MOST_WORDS]
        report.left += self._arrivals()

        eraser = None
        if by is not None:
            report.erasure = ERASURE + secrets.token_hex(8)
            own = [f.name for f in streams if search.is_theirs(f.name) and not self._objection(f)]
            self._append(Found(report.erasure, Erasure()), "erasing", by=by, streams=own)
            eraser = Eraser(self._text, search.is_theirs, self._ledger_id, report.erasure)
            self._owner.outwait_appends()
        for kind in _KINDS:
            rest = (found for found in streams if found.name.startswith(kind))
            while page := list(itertools.islice(rest, PAGE)):
                self._replace(page, eraser, report)
        report.left += (self._item(f, KEPT) for f in streams if not f.name.startswith((*_KINDS,)))
        if report.erasure:
            for file in (file for file in files if due[file]):
                archive.rewrite(file, self._session, without=due[file])
            archives = [file.stem for file in files if due[file]]
            counts = {"erased": len(report.erased), "left": len(report.left)}
            for found in (*self._session.streams([report.erasure]), *cut_short):
                self._append(found, "erased", **counts, archives=archives)
        return report

    def _cut_short(self) -> list[Found]:
        """Their streams may no longer be found by any text, so the next erasure takes them."""
        names = (name for page in self._session.names(ERASURE) for name in page)
        return [f for f in self._session.streams(names) if not (f.fault or f.state.is_done)]

    def _pages(self, names: list[str]) -> Iterator[list[Found]]:
        for start in range(0, len(names), PAGE):
            yield self._survey.read(names[start : start + PAGE], "Reading what was found")

    def _due_in(self, file: Path) -> set[str]:
        """What only mentions them goes too, as no record can be changed within its chain."""
        search, reader = self._search, archive.Reader(file, self._session)
        return {
            stream
            for stream in map(stream_of, reader.envelopes())
            if search.is_theirs(stream) or stream in search.archived[file]
        }

    def _arrivals(self) -> Iterator[Item]:
        for id, body in self._owner.arrivals():
            if self._text.is_in(self._payloads.or_as_it_is(body).decode(errors="replace")):
                yield Item("arrival", id, why=UNVERIFIED)

    def _objection(self, found: Found) -> str | None:
        if not found.name.startswith((*_KINDS,)):
            return KEPT
        if isinstance(found.state, Resource) and not found.fault:
            return (
                UNFINISHED
                if self._text.role_in(found.state.stored()) and found.state.holders
                else None
            )
        return self._survey.objection(found, self._survey.effects([found]))

    def _replace(self, page: list[Found], eraser: Eraser | None, report: Report) -> None:
        due = []
        for found in page:
            if why := self._objection(found):
                report.left.append(self._item(found, why))
            else:
                due.append(found)
        if eraser is None:
            report.erased += map(self._item, due)
            return
        self._brakes.require_no_quarantine("erased")
        marks = {
            chain.stream: chain.marks
            for chain in archive.chains(
                self._owner.envelopes({found.name: found.head for found in due}), self._payloads
            )
        }
        # A prune may have taken one meanwhile, which also makes its write fail.
        records = [(found, eraser.record(found, marks.get(found.name, ""))) for found in due]
        heads = {}
        for found, head in zip(due, self._session.append(records).wait(), strict=True):
            if head:
                heads[found.name] = head
                report.erased.append(self._item(found))
            else:
                self._survey.leave(found, RECENT)
                report.left.append(self._item(found, RECENT))
        self._owner.delete_behind(heads)

    def _append(self, found: Found, kind: str, **body: object) -> None:
        self._session.append([(found, Record(kind, "", body))]).wait()

    def _item(self, found: Found, why: str | None = None) -> Item:
        state, whole = found.state, self._search.roles[found.name] is Role.OWN
        why = UNTRUSTED if found.fault else why
        if isinstance(state, Key) and state.latest:
            return Item(
                "effect", state.latest.id, state.app, state.latest.contract.tool, whole, why
            )
        if isinstance(state, Workflow) and state.id and not is_nameless(state.id):
            return Item("workflow", state.id, state.app, state.name, whole, why)
        if isinstance(state, Message) and state.id:
            return Item("message", state.id, None, state.letter.destination, whole, why)
        kind = next((noun for start, noun in _KINDS.items() if found.name.startswith(start)), None)
        return Item(kind or "stream", found.name, getattr(state, "app", None), None, whole, why)
