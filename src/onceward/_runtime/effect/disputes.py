"""Tells the workflows that rest on an effect that it is in dispute.

A run does not read a confirmed effect again, so the record goes into its own stream. That takes
the claim from it: whatever it writes next, it has to start from the ledger.
"""

from collections.abc import Sequence

from ..._core.effect.key import Key
from ..._core.effect.state import BARE
from ..._core.records.identity import workflow_stream
from ..._core.records.types import Record
from ..._core.workflow.state import Workflow
from ..store import Draft, Store, Stream


def resting_on(store: Store, key: Key, effect_id: str) -> list[Stream[Workflow]]:
    if key.undone_by(key[effect_id]):
        return []
    members = (id for id in key[effect_id].members if not id.startswith(BARE))
    return [store.workflow(workflow_stream(key.app, id)) for id in members]


def draft_notices(draft: Draft, workflows: Sequence[Stream[Workflow]], effect_id: str) -> None:
    for stream in workflows:
        if draft.state(stream).phase in ("open", "committing"):
            draft.add(stream, Record("disputed", effect_id, {}))


async def announce(store: Store, key: Key, effect_id: str) -> None:
    if workflows := resting_on(store, key, effect_id):
        await store.refresh(workflows)
        await store.change(
            workflows, lambda draft: draft_notices(draft, workflows, effect_id), fenced=False
        )
