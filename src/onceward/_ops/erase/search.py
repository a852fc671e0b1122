"""Finds a person's streams: those that have the text, and the rest of the same work.

It reads every record as it is stored, since the search index leaves out secrets, steps, errors and
messages, and a stream that does not verify may have the text too.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..._core.effect.key import Key
from ..._core.effect.state import BARE
from ..._core.messaging.message import message_stream
from ..._core.records.envelope import Envelope
from ..._core.records.identity import effect_stream, is_workflow, resource_stream, workflow_stream
from ..._core.records.pruned import PRUNED
from ..._core.records.types import Head, Json
from ..._core.safety.erasure import ERASURE
from ..._core.workflow.state import Workflow
from ..._ledger.seals import stream_of
from ..prune import archive
from ..prune.owner import Owner
from ..prune.rules import KEY, MESSAGE, Found
from ..prune.session import PruneSession
from .text import Role, Text, leaves

MOST_WORDS = 5

_ALL = Head(1 << 62)
_EFFECT = re.compile(r"[0-9a-f]{32}(?=-[0-9])")
_MESSAGE = re.compile(r"msg-[0-9a-f]{32}")


class Search:
    def __init__(
        self, text: Text, session: PruneSession, owner: Owner, progress: Callable[[str], None]
    ) -> None:
        self.roles: dict[str, Role] = {}  # by stream
        self.archived: dict[Path, dict[str, Role]] = {}  # the streams of each file that have it
        self.archives: set[str] = set()  # the names of all that the ledger knows of
        self.longer_words: dict[str, None] = {}
        self._text, self._session, self._owner = text, session, owner
        self._payloads, self._progress = session.payloads().wait(), progress
        self._records = 0

    def is_theirs(self, stream: str) -> bool:
        return self.roles.get(stream) is Role.OWN

    def run(self, files: Iterable[Path], known: Iterable[str]) -> None:
        """`known` are streams of theirs that need not have the text."""
        self.roles = dict.fromkeys(known, Role.OWN)
        self._look(self._stored(""))
        for file in files:
            self.archived[file] = self._look(archive.Reader(file, self._session).envelopes())
        self._follow()
        if keys := {name.removeprefix(KEY) for name in self._own(KEY)}:
            self._add_messages_about(keys)

    def _own(self, kind: str) -> list[str]:
        return [name for name in self.roles if name.startswith(kind) and self.is_theirs(name)]

    def _stored(self, kind: str) -> Iterator[Envelope]:
        for names in self._session.names(kind):
            yield from self.envelopes(name for name in names if not name.startswith(ERASURE))

    def envelopes(self, names: Iterable[str]) -> Iterator[Envelope]:
        return self._owner.envelopes(dict.fromkeys(names, _ALL))

    def _bodies(self, envelopes: Iterable[Envelope]) -> Iterator[tuple[Envelope, dict[str, Json]]]:
        for envelope in envelopes:
            self._records += 1
            if not self._records % 1000:
                self._progress(f"Searching ({self._records:,} records read)")
            try:
                yield envelope, self._payloads.decode(envelope.payload)
            except ValueError:  # its stream does not verify, which the survey reports
                yield envelope, {"value": envelope.payload.decode(errors="replace")}

    def _look(self, envelopes: Iterable[Envelope]) -> dict[str, Role]:
        found: dict[str, Role] = {}
        for envelope, body in self._bodies(envelopes):
            stream = stream_of(envelope)
            if envelope.route_status in (PRUNED, "forgotten") and body.get("archive"):
                self.archives.add(str(body["archive"]))
            if role := self._text.role_in(body):
                found[stream] = max(role, found.get(stream, role))
                self._add(stream, role)
            if len(self.longer_words) < MOST_WORDS:
                self.longer_words |= dict.fromkeys(self._text.longer_words_in(body))
        return found

    def _add(self, stream: str, role: Role) -> None:
        self.roles[stream] = max(role, self.roles.get(stream, role))

    def _follow(self) -> None:
        """A workflow has seen what its effects have, and has given them what it knows."""
        done: set[str] = set()
        while names := [n for n in (*self._own(KEY), *self._own("workflow:")) if n not in done]:
            done.update(names)
            for found in self._session.streams(names):
                if isinstance(found.state, Key):
                    self._follow_key(found)
                elif found.state.app:
                    self._follow_workflow(found)

    def _follow_key(self, found: Found) -> None:
        for effect in found.state.effects.values():
            for id in (effect.sender, *effect.members):
                if not id.startswith(BARE):
                    self._add(workflow_stream(found.state.app, id), Role.OWN)
            if effect.resource:
                self._add(resource_stream(found.state.app, effect.resource), Role.MENTION)
            if isinstance(effect.result, str) and _MESSAGE.fullmatch(effect.result):
                self._add(message_stream(effect.result), Role.OWN)

    def _follow_workflow(self, found: Found) -> None:
        workflow: Workflow = found.state
        app, names = workflow.app, {*map(effect_stream, workflow.effect_ids)}
        if workflow.parent:
            self._add(workflow_stream(app, workflow.parent), Role.OWN)
        for envelope, body in self._bodies(self.envelopes([found.name])):  # of earlier runs too
            with suppress(KeyError, TypeError):
                match envelope.route_status:
                    case "asked":
                        names.add(effect_stream(envelope.effect_id))
                    case "entered":
                        names.add(workflow_stream(app, body["id"]))
                    case "read" | "wants":
                        self._add(resource_stream(app, body["resource"]), Role.MENTION)
        parts = [part for part in self._session.streams(names) if part.head.log_id]
        calls = Counter(map(_code, parts))
        is_about_them = self._text.is_in(workflow.id) or self._text.is_in(workflow.tenant)
        for part in parts:
            # A workflow that calls one tool many times may be working through many people.
            is_own = (is_about_them or calls[_code(part)] == 1) and not self._is_shared(part)
            self._add(part.name, Role.OWN if is_own else Role.MENTION)

    def _is_shared(self, part: Found) -> bool:
        if is_workflow(part.name):
            return False
        members = (id for effect in part.state.effects.values() for id in effect.members)
        app = part.state.app
        return any(
            m.startswith(BARE) or not self.is_theirs(workflow_stream(app, m)) for m in members
        )

    def _add_messages_about(self, keys: set[str]) -> None:
        """Such as the notice of a hold, or a provider's report."""
        for envelope, body in self._bodies(self._stored(MESSAGE)):
            texts = (leaf for _, leaf in leaves(body) if isinstance(leaf, str))
            if any(not keys.isdisjoint(_EFFECT.findall(text)) for text in texts):
                self._add(stream_of(envelope), Role.OWN)


def _code(part: Found) -> tuple[bool, str]:
    if isinstance(part.state, Key):
        return True, part.state.latest.contract.tool if part.state.latest else ""
    return False, part.state.name or ""
