"""Tells the workflows that rest on an effect that it is in dispute."""

from .._core.effect import BARE
from .._core.identity import workflow_stream
from .._core.key import Key
from .._core.records import Record
from .store import Draft, Store


async def announce(store: Store, key: Key, effect_id: str) -> None:
    """A run does not read a confirmed effect again, so the record goes into its own stream.

    That takes the claim from it: whatever it writes next, it has to start from the ledger.
    """
    members = (id for id in key[effect_id].members if not id.startswith(BARE))
    streams = [store.workflow(workflow_stream(key.app, id)) for id in members]

    def decide(draft: Draft) -> None:
        for stream in streams:
            if draft.state(stream).phase in ("open", "committing"):
                draft.add(stream, Record("disputed", effect_id, {}))

    if streams and not key.undone_by(key[effect_id]):
        await store.refresh(streams)
        await store.change(streams, decide, fenced=False)
