"""An agent inside a workflow's function or an activity, which is run again from its top.

Its framework makes up a new stamp each time, so a request goes by its history instead, and by how
many like ones that code has seen to their end.
"""

from collections import Counter
from weakref import WeakKeyDictionary

from ..._core.records.identity import digest
from ..._runtime.workflow.run import Run
from .conversation_position import Place, Stamp

_finished: WeakKeyDictionary[Run, Counter[tuple[str, str]]] = WeakKeyDictionary()


def placed(run: Run | None, place: Place) -> Place:
    if not (run and run.replays):
        return place
    number = _finished.get(run, Counter())[place.conversation, place.turn]
    return place._replace(stamp=Stamp(digest(place.turn, str(number), run.replays)), replayed=True)


def note_end(run: Run | None, place: Place) -> None:
    if run and run.replays:
        _finished.setdefault(run, Counter())[place.conversation, place.turn] += 1
