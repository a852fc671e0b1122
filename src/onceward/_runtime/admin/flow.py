"""What has led up to a workflow's commit, for a person who is to approve a part of it."""

from collections.abc import Iterable
from typing import NamedTuple

from ..._core.effect.contract import is_apply
from ..._core.effect.state import BARE, Effect
from ..._core.records.identity import Request, workflow_stream
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..._core.workflow import flow
from ..._core.workflow.state import Workflow
from ..._core.workflow.workspace import has_diff
from ..store import Store
from .nearby_secrets import Nearby

MOST_EFFECTS = 200  # the latest


class Shown(NamedTuple):
    tool: str
    args: Json
    sources: list[str]  # the names of the earlier results that its arguments contain


class Leadup(NamedTuple):
    """Secrets are masked, and an earlier result is only named."""

    diffs: list[tuple[str, str]]  # each with its folder
    sent: list[Shown]
    unsent: list[Shown]
    left_out: int = 0  # earlier effects


NOTHING = Leadup([], [], [])


async def around(store: Store, app: str, effect: Effect) -> Leadup:
    """That of the first workflow which wants it, if it needs approval or commits a workspace."""
    id = next((member for member in effect.members if not member.startswith(BARE)), None)
    if id is None or not (effect.approval or is_apply(effect.contract.tool)):
        return NOTHING
    await store.read([stream := store.workflow(workflow_stream(app, id))])
    if stream.fault or stream.state.tenant != effect.tenant:
        return NOTHING
    return await of(store, stream.state, is_for_tenant=effect.tenant is not None)


async def of(store: Store, workflow: Workflow, is_for_tenant: bool = False) -> Leadup:
    """One that `is_for_tenant` tells nothing of a workflow that serves others too."""
    ids = workflow.effect_ids
    keys = {id: store.key(id) for id in ids[-MOST_EFFECTS:]}
    await store.read(keys.values())
    found = (key.state.find(id) for id, key in keys.items() if not key.fault)
    effects = [effect for effect in found if effect]
    staged = [item.request for s, item in workflow.staged.items() if s not in workflow.asks]
    everything: list[Effect | Request] = [*effects, *staged]
    if is_for_tenant and any(one.tenant not in (None, workflow.tenant) for one in everything):
        return NOTHING
    await (nearby := Nearby(store)).read([workflow])
    hidden = secrets.of(await nearby.informed(workflow), *everything)
    unsent: list[Effect | Request] = [e for e in effects if not (e.attempts or e.resolved)]
    unsent = [one for one in (*unsent, *staged) if not is_apply(one.contract.tool)]
    earlier = flow.results(workflow, effects)
    tracer = flow.Tracer(earlier if unsent else ())

    def shown(one: Effect | Request, sources: Iterable[flow.Result] = ()) -> Shown:
        names = [*dict.fromkeys(source.name for source in sources)]
        return Shown(one.contract.tool, secrets.args_of(one, hidden), names)

    commits = (one.args for one in everything if is_apply(one.contract.tool))
    return Leadup(
        [(args["folder"], hidden.text(args["diff"])) for args in commits if has_diff(args)],
        [shown(r.effect) for r in earlier if r.effect and r.effect.state == "confirmed"],
        [shown(one, tracer.sources(one.args)) for one in unsent],
        len(ids) - len(keys),
    )
