"""The page of one workflow, or of one effect."""

import math
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from starlette.exceptions import HTTPException

from .._checker import ANOMALIES
from .._core import guarantees, retries
from .._core.dedup import is_business_key
from .._core.effect import BARE, Effect
from .._core.errors import Invalid
from .._core.identity import checked_name, effect_stream, workflow_stream
from .._core.premises import Dependency
from .._core.producer import REMOTE
from .._core.profiles import UNKNOWN_SAFE, Policy
from .._core.records import Head
from .._core.workflow import Staged
from .._ledger.postgres import Postgres
from .._runtime.accounts import Account, Accounts
from .._runtime.worker import Worker
from . import timeline
from .frame import Visiting

PAGE = 50  # effects
MOST_LISTED = 20  # of anything else

routes = APIRouter()


@routes.get("/workflow")
async def workflow(
    visit: Visiting, id: str = "", app: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    ledger = visit.console.site.host.ledger
    if app:
        checked_name("an app", app.removeprefix(REMOTE))

    async def read(worker: Worker) -> tuple[str, dict[str, Any]]:
        # An id may begin or end with a space, but more often it was pasted with one.
        for text in dict.fromkeys((id, id.strip() or id)):
            workflow_stream(app, text)
            apps = [app] if app else await ledger.apps_with(text)
            if apps:
                break
        if len(apps) > 1:
            return "which_app.html", {"id": text, "apps": apps}
        try:
            account = await Accounts(worker, ledger).of(text, apps[0] if apps else None)
        except Invalid as error:
            raise HTTPException(404, str(error)) from None
        return "workflow.html", await _values(ledger, account, page)

    template, values = await visit.ask(read)
    return visit.page(template, **values)


async def _values(ledger: Postgres, account: Account, page: int) -> dict[str, Any]:
    pages = max(1, math.ceil(len(account.effects) / PAGE))
    page = min(page, pages)
    effects, workflow = account.effects[(page - 1) * PAGE : page * PAGE], account.workflow
    own = [workflow_stream(account.app, account.status.id)] if workflow else []
    names = [*own, *(effect_stream(effect.id) for effect in effects)]
    tails, now = await ledger.read(dict.fromkeys(names, Head())), account.now.latest
    lanes = [timeline.of_workflow(tails[own[0]].facts, workflow.finished)] if workflow else []
    for effect in effects:
        facts = tails[effect_stream(effect.id)].facts
        lanes += [timeline.of_effect(one, facts, now) for one in (effect, effect.undo) if one]
    policy = _policy(account)
    return {
        "account": account,
        "pruned": next((one.pruned for one in (workflow, *effects[:1]) if one), None),
        "status": account.status,
        "lanes": lanes,
        "scale": timeline.Scale(lanes, now),
        "duration": timeline.duration,
        "first": timeline.FIRST,
        "page": page,
        "pages": pages,
        "most": MOST_LISTED,
        "staged": _staged(account),
        "depends": _dependencies(account),
        "parts": _parts(account),
        "workflows_of": _workflows_of,
        "profiles": policy and list(dict.fromkeys((UNKNOWN_SAFE, *policy.require))),
        "guarantees": policy and _guarantees(account, policy),
        "anomalies": ANOMALIES,
        "records": sum(tail.head.log_id for tail in tails.values()),
        "streams": len(tails),
        "faults": list(
            dict.fromkeys([*account.faults, *(t.fault for t in tails.values() if t.fault)])
        ),
        "unaccepted": {e.id for e in account.effects if e.is_residue and not e.accepted_by},
    }


def _workflows_of(effect: Effect) -> list[str]:
    """One that has aborted is no longer a member, though it may have sent the effect."""
    members = () if effect.id.endswith("u") else dict.fromkeys((effect.sender, *effect.members))
    return [member for member in members if not member.startswith(BARE)]


def _is_ours(account: Account, part: str) -> bool:
    outermost = account.outermost
    return bool(outermost and (not account.part or account.part in outermost.parts.path(part)))


def _staged(account: Account) -> list[Staged]:
    """Those that have not been asked for yet."""
    if not (outermost := account.outermost):
        return []
    waiting = (item for slot, item in outermost.staged.items() if slot not in outermost.asks)
    return [item for item in waiting if _is_ours(account, item.part)]


def _dependencies(account: Account) -> list[Dependency]:
    depends = account.outermost.depends if account.outermost else ()
    return list({(d.on, d.how): d for d in depends if _is_ours(account, d.part)}.values())


def _parts(account: Account) -> dict[str, str]:
    """The states of its nested workflows, by id."""
    parts = account.outermost.parts.all if account.outermost else {}
    return {p.id: p.state for p in parts.values() if p.id and _is_ours(account, p.parent)}


def _policy(account: Account) -> Policy | None:
    """None for an effect of a workflow, whose guarantees are that one's, and once it is pruned."""
    if account.workflow:
        return None if account.workflow.pruned else account.workflow.policy
    return Policy() if any(e.sender.startswith(BARE) for e in account.effects) else None


def _guarantees(account: Account, policy: Policy) -> guarantees.Guarantees:
    """For the tools that it has used so far, in the way that it used them.

    A call outside any workflow is its own commit, as a staged effect is part of one.
    """
    called = set()
    if outermost := account.outermost:
        called = {ask.effect_id for s, ask in outermost.asks.items() if s not in outermost.staged}
    used = [(effect.contract, effect.key, effect.id in called) for effect in account.effects]
    used += [(item.request.contract, item.request.key, False) for item in _staged(account)]
    tools: dict[str, bool] = {}
    for contract, _, is_called in used:
        tools[contract.tool] = tools.get(contract.tool, False) or is_called
    contracts = dict.fromkeys((contract, is_business_key(key)) for contract, key, _ in used)
    # Any other key is one that the gateway or an adapter has made up, for a call that had none.
    exposed = {c.tool: retries.at_least(False) for c, k, _ in used if k and not is_business_key(k)}
    return guarantees.derive(policy._replace(tools=tools), contracts, exposed)
