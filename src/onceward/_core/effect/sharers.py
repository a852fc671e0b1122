"""Keeps a key that many workflows share as quick to read and to change as any other.

Each sharer adds a record, since a dispute has to find the open ones. Now and then a restatement
leaves out most of those that have committed. One of them is enough to keep the effect for good.
"""

from collections.abc import Collection

from ..records import restated
from ..records.types import Record
from ..workflow.state import Workflow
from . import restatement
from .key import Key
from .state import BARE

RESTATE_AFTER = 200  # records
LISTED = 50  # committed sharers that stay on the list, and so in `show` and in holds


def is_due(key: Key, length: int) -> bool:
    """`length` is that of its stream."""
    is_still = not (key.busy or key.waiters or key.paused)
    return length >= (key.restate_at or RESTATE_AFTER) and is_still


def of_latest(key: Key) -> list[str]:
    """The workflows that want its latest effect."""
    members = key.latest.members if key.latest else {}
    return [member for member, wants in members.items() if wants and not member.startswith(BARE)]


def keeps_for_good(workflow: Workflow, effect_id: str) -> bool:
    kept = (ask.effect_id for ask in workflow.kept().values())
    return workflow.phase == "committed" and effect_id in kept


def record(
    key: Key, length: int, effect_id: str, keepers: Collection[str], ledger_id: str
) -> Record | None:
    """A restatement, if one is due. The `keepers` keep that effect for good."""
    if not (key.latest and key.latest.id == effect_id and is_due(key, length)):
        return None
    latest = key.latest.copy()
    for member in [member for member in of_latest(key) if member in keepers][LISTED:]:
        del latest.members[member]
        latest.unlisted += 1
    latest.send_by = {m: at for m, at in latest.send_by.items() if m in latest.members}
    # A larger state is restated less often, so that it adds only so much to each record.
    size = len(latest.members) + len(key.effects) + len(key.conversations)
    state = restatement.stored((key.effects | {effect_id: latest}).values()) | {
        "app": key.app,
        "key": latest.key,
        "residue": key.residue,
        "conversations": key.conversations,
        "next": length + max(RESTATE_AFTER, size),
    }
    return restated.record(state, ledger_id, effect_id)
