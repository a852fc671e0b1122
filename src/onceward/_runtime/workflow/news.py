"""Tells a workflow what other work has done to the resources that it has read."""

from ..._core.isolation.resource import Resource
from ..._core.records.identity import canonical, shorten
from ..._core.safety import secrets
from ..._core.workflow.state import Workflow
from ..effect.effects import Effects
from ..store import Store

MOST_WRITES = 5
LONGEST_ARGS = 300


async def writes_since(store: Store, resource: Resource, version: int, tenant: str | None) -> str:
    """In words, the latest last. Of another tenant's, only the tool is told."""
    ids = [id for since, wrote in resource.recent if since >= version for id in wrote]
    keys = {id: store.key(id) for id in ids[-MOST_WRITES:]}
    await store.read(keys.values())
    told = []
    for effect in (key.state.find(id) for id, key in keys.items() if not key.fault):
        if effect and effect.outcome == "confirmed":
            is_shown = effect.tenant == tenant and not effect.pruned
            args = shorten(canonical(secrets.args_of(effect)), LONGEST_ARGS) if is_shown else ""
            undone = " (undone since)" if effect.state == "undone" else ""
            told.append(f"{effect.contract.tool.partition('@')[0]} {args}".strip() + undone)
    return f" The latest writes: {'; '.join(told)}." if told else ""


async def of_reads(store: Store, effects: Effects, workflow: Workflow) -> list[str]:
    """A sentence for each resource to which a write of the workflow's would now be stale."""
    names = dict.fromkeys(read.resource for read in workflow.reads.made)
    streams = {name: effects.resources.stream(name) for name in names}
    await store.read(streams.values())
    told = []
    for name, stream in streams.items():
        await effects.resources.tidy(stream)
        reads = workflow.reads.counting(name, "", workflow.parts)
        version = min((read.version for read in reads), default=stream.state.version)
        if version < stream.state.version and not stream.fault:
            what = await writes_since(store, stream.state, version, workflow.tenant)
            told.append(
                f"Other work has changed {shorten(name)!r} since you read it.{what} Read it again "
                "before you rely on it."
            )
    return told
