"""Tells one request of a user's from the next.

Inside a workflow's function or an activity, which is run again from its top, the framework would
make up a new stamp each time. So there a request goes by its history instead, and by how many like
ones that code has seen to their end.
"""

import secrets
from collections import Counter
from weakref import WeakKeyDictionary

from ..._core.dedup.conversation_position import Place, Stamp
from ..._core.records.identity import digest
from ..._runtime.session import WorkflowSession

_finished: WeakKeyDictionary[WorkflowSession, Counter[tuple[str, str]]] = WeakKeyDictionary()


def new_stamp() -> Stamp:
    return Stamp(secrets.token_hex(12))


def placed(session: WorkflowSession | None, place: Place) -> Place:
    if not (session and session.replays):
        return place
    number = _finished.get(session, Counter())[place.conversation, place.turn]
    stamp = Stamp(digest(place.turn, str(number), session.replays))
    return place._replace(stamp=stamp, replayed=True)


def note_end(session: WorkflowSession | None, place: Place) -> None:
    if session and session.replays:
        _finished.setdefault(session, Counter())[place.conversation, place.turn] += 1
