"""Writes evidence about an effect, and with a dispute tells the workflows that rest on it.

A run does not read a confirmed effect again, so a notice goes into its own stream, in the same
write as the dispute. That takes the claim from it: whatever it writes next, it has to start from
the ledger.
"""

from collections.abc import Callable

from ..._core.effect.key import Key
from ..._core.effect.state import BARE
from ..._core.errors import Unavailable
from ..._core.records import on_workflow
from ..._core.records.identity import workflow_stream
from ..._core.workflow.state import Workflow
from ..store import Store, Untrusted, trusted
from ..stream import Draft, Stream


class Postponed(Unavailable):
    """The vault keeps a workflow from being read, so a dispute would lack its notice."""


class _Unread(Exception):
    def __init__(self, workflows: list[Stream[Workflow]]) -> None:
        self.workflows = workflows


async def record(
    store: Store, stream: Stream[Key], effect_id: str, decide: Callable[[Draft], None]
) -> None:
    """As `Store.change` with no fence, since evidence counts whoever brings it."""
    read: list[Stream[Workflow]] = []
    sound: list[Stream[Workflow]] = []  # the others are held already

    def with_notices(draft: Draft) -> None:
        decide(draft)
        if not ((key := draft.states.get(stream)) and key[effect_id].dispute):
            return
        if (resting := _resting_on(store, key, effect_id)) != read:
            raise _Unread(resting)
        for workflow in sound:
            if draft.state(workflow).phase in ("open", "committing"):
                draft.add(workflow, on_workflow.DISPUTED(effect_id, {}))

    while True:
        try:
            return await store.change([stream, *sound], with_notices, fenced=False)
        except _Unread as unread:
            read = unread.workflows
            await store.read(read)
        except Untrusted as untrusted:
            if untrusted.stream not in sound:
                raise
        try:
            sound = trusted(read, "A dispute cannot be recorded")
        except Unavailable as error:
            raise Postponed(str(error)) from None


def _resting_on(store: Store, key: Key, effect_id: str) -> list[Stream[Workflow]]:
    if key.undone_by(key[effect_id]):
        return []
    members = (id for id in key[effect_id].members if not id.startswith(BARE))
    return [store.workflow(workflow_stream(key.app, id)) for id in members]
