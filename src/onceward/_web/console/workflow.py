"""The page of one workflow, effect or message."""

import math
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Response

from ..._bus import accounts as messages
from ..._core.dedup import retry_report as retries
from ..._core.dedup.dedup import is_business_key
from ..._core.effect.contract import ASK, POST
from ..._core.effect.state import BARE, Effect
from ..._core.events import signalling
from ..._core.isolation import guarantees
from ..._core.isolation.profiles import ANOMALIES, UNKNOWN_SAFE, Policy
from ..._core.messaging.message import is_message_id, is_on_bus
from ..._core.messaging.producer import checked_app
from ..._core.records.identity import workflow_stream
from ..._core.workflow import awaited
from ..._core.workflow.state import Workflow
from ..._core.workflow.workspace import without_diff
from ..._ops.ledger import Account, Run
from . import timeline
from .frame import Visit, Visiting
from .view import Shown, Summary

PAGE = 50  # effects
MOST_PARTS = 200  # of one run
MOST_LISTED = 20  # of anything else

routes = APIRouter()


class Refused(NamedTuple):
    """Why one of the page's forms was turned down, and what was typed for a signal."""

    why: str = ""
    name: str = ""
    payload: str = ""


@routes.get("/workflow")
async def workflow(
    visit: Visiting, id: str = "", app: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    if app:
        checked_app(app)
    if is_on_bus(id.strip()):
        return visit.page("message.html", **_of_message(await visit.view.message(id.strip())))
    # An id may begin or end with a space, but more often it was pasted with one.
    for text in dict.fromkeys((id, id.strip() or id)):
        workflow_stream(app, text)
        if apps := [app] if app else await visit.view.apps_with(text):
            break
    if len(apps) > 1:
        return visit.page("which_app.html", id=text, apps=apps)
    return _page(
        visit, await visit.view.work(text, apps[0] if apps else None), 200, Refused(), page
    )


async def again(visit: Visit, app: str, id: str, status: int, refused: Refused) -> Response:
    return _page(visit, await visit.view.work(id, app), status, refused, 1)


def _page(
    visit: Visit, work: Shown | Summary, status: int, refused: Refused, page: int
) -> Response:
    if isinstance(work, Summary):
        return visit.page("work_summary.html", status, work=work, most=MOST_PARTS)
    values = _values(work.account, page)
    return visit.page("workflow.html", status, refused=refused, outside=work.outside, **values)


def _of_message(account: messages.Account) -> dict[str, Any]:
    lane = timeline.lane("Message", "message", account.events, False, 0)
    drawing = {"scale": timeline.Scale([lane], 0), "first": timeline.FIRST}
    return {**account._asdict(), "lane": lane, **drawing}


class TimelineRow(NamedTuple):
    """A run, an effect or an undo, with its lane."""

    lane: timeline.Lane
    run: Run | None = None  # that it is, or that first asked for it
    effect: Effect | None = None


def _values(account: Account, page: int) -> dict[str, Any]:
    pages = max(1, math.ceil(len(account.effects) / PAGE))
    page = min(page, pages)
    effects = account.effects[(page - 1) * PAGE : page * PAGE]
    entries = _entries(account, effects)
    lanes, policy = [entry.lane for entry in entries], _policy(account)
    own = account.workflow or Workflow()
    return {
        "account": account,
        "version": awaited.version(own),
        "takes_signals": own.phase == "open" and own.name and not account.faults,
        "signal_key": f"console-{secrets.token_hex(8)}",
        "signalling": signalling,
        "without_diff": without_diff,
        "pruned": next((one.pruned for one in (account.workflow, *effects[:1]) if one), None),
        "status": account.status,
        "entries": entries,
        "lanes": lanes,
        "scale": timeline.Scale(lanes, account.now.latest),
        "duration": timeline.duration,
        "first": timeline.FIRST,
        "page": page,
        "pages": pages,
        "most": MOST_LISTED,
        "most_parts": MOST_PARTS,
        "retried": _is_retried(account),
        "runs_of": account.runs_by_effect(),
        "left_by": {i.effect_id: run.workflow.number for run in account.runs for i in run.residue},
        "workflows_of": _workflows_of,
        "message_of": _message_of,
        "is_call": any(effect.sender.startswith(BARE) for effect in account.effects),
        "profiles": policy and list(dict.fromkeys((UNKNOWN_SAFE, *policy.require))),
        "guarantees": policy and _guarantees(account, policy),
        "anomalies": ANOMALIES,
        "unaccepted": {e.id for e in account.effects if e.is_residue and not e.accepted_by},
    }


def _is_retried(account: Account) -> bool:
    return bool(account.workflow and account.workflow.number > 1)


def _entries(account: Account, effects: list[Effect]) -> list[TimelineRow]:
    """Each run, and after it those of these effects that it was the first to ask for."""
    if not account.runs:
        return [entry for effect in effects for entry in _of_effect(account, None, effect)]
    entries, asked_by = [], account.runs_by_effect()
    for run in account.runs:
        number = run.workflow.number
        name = f"Run {number}" if _is_retried(account) else "Workflow"
        waiting = not (run.workflow.finished or account.faults)
        lane = timeline.lane(name, f"run-{number}", run.events, waiting, account.now.latest)
        entries.append(TimelineRow(lane, run))
        own = (effect for effect in effects if asked_by[effect.id][0] is run)
        entries += (entry for effect in own for entry in _of_effect(account, run, effect))
    return entries


def _of_effect(account: Account, run: Run | None, effect: Effect) -> Iterator[TimelineRow]:
    for one in filter(None, (effect, effect.undo)):
        waiting = account.trusts(one) and not one.resolved
        events, now = account.events[one.id], account.now.latest
        name = f"signal {sent.name}" if (sent := signalling(one)) else one.contract.tool
        lane = timeline.lane(name, one.id, events, waiting, now)
        yield TimelineRow(lane._replace(undo=one.id.endswith("u")), run, one)


def _workflows_of(effect: Effect) -> list[str]:
    """One that has aborted is no longer a member, though it may have sent the effect."""
    members = () if effect.id.endswith("u") else dict.fromkeys((effect.sender, *effect.members))
    return [member for member in members if not member.startswith(BARE)]


def _message_of(effect: Effect) -> str | None:
    is_sent = effect.contract.tool in (POST.tool, ASK.tool) and is_message_id(effect.result)
    return str(effect.result) if is_sent else None


def _policy(account: Account) -> Policy | None:
    """None for an effect of a workflow, whose guarantees are that one's.

    Also before it has begun, and where a prune or a bad record may hide some of its tools.
    """
    if account.faults:
        return None
    if account.workflow:
        is_unknown = account.workflow.pruned or account.workflow.phase == "new"
        return None if is_unknown else account.workflow.policy
    return Policy() if any(e.sender.startswith(BARE) for e in account.effects) else None


def _guarantees(account: Account, policy: Policy) -> guarantees.Guarantees:
    """For the tools that it has used so far, in the way that it used them.

    A call outside any workflow is its own commit, as a staged effect is part of one.
    """
    called = {id for run in account.runs for id in run.outline.called}
    used = [(effect.contract, effect.key, effect.id in called) for effect in account.effects]
    used += [(request.contract, request.key, False) for request, *_ in account.outline.staged()]
    tools: dict[str, bool] = {}
    for contract, _, is_called in used:
        tools[contract.tool] = tools.get(contract.tool, False) or is_called
    contracts = dict.fromkeys((contract, is_business_key(key)) for contract, key, _ in used)
    # Any other key is one that the gateway or an adapter has made up, for a call that had none.
    exposed = {c.tool: retries.at_least(False) for c, k, _ in used if k and not is_business_key(k)}
    return guarantees.derive(policy._replace(tools=tools), contracts, exposed)
