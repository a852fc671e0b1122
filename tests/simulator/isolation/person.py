"""An operator who also approves, corrects and denies, and settles releases that went wrong."""

import math
from typing import NamedTuple

from .. import person

END_BY_THEMSELVES = ("resource", "unverified_undo", "failing")


class Consent(NamedTuple):
    args: dict
    until: float


async def decide(world, desk, hold):
    world.met.add(f"hold: {hold.kind}")
    if hold.kind == "approval":
        await _review(world, desk, hold)
    elif hold.kind in ("refused", "expired", "residue"):
        await _unsnag(world, desk, hold)
    elif _is_beyond_workers(world, hold):
        await person.give_up(world, desk, hold)
    elif hold.kind in ("unasked", "stalled", "bug", "diverged"):
        world.judge.problems.append(f"needless hold: {hold.reason}")
    elif hold.kind not in END_BY_THEMSELVES:
        await person.decide(world, desk, hold)


def _is_beyond_workers(world, hold):
    if hold.kind == "diverged":
        return hold.workflow_ids[0] in world.grounds.may_diverge
    return hold.kind == "dependency" and "That failed" in hold.reason


async def _review(world, desk, hold):
    id, roll, judge = hold.effect_id, world.random.random(), world.judge
    judge.reviewing(effect := judge.stored(id))
    if roll < 0.2:
        world.grounds.denied.add((hold.tool, effect.args["order"]))
        await desk.deny(None, id, "operator", "no")
        world.met.add("denied")
        return
    changes = {"amount": effect.args["amount"] + 1} if roll < 0.35 else {}
    if changes:
        world.grounds.corrected.add((effect.contract.tool, effect.args["order"]))
    life = world.random.choice([0.01, 0.3]) if roll > 0.75 else None
    if judge.consents[id]:
        world.met.add("approved again after an expiry")
    # It may be acted on before the operator hears that it was recorded.
    judge.consents[id].append(Consent(effect.args | changes, math.inf))
    try:
        await desk.approve(None, id, "operator", changes, life)
    finally:
        consent = judge.consents[id].pop()
    judge.consents[id].append(consent._replace(until=world.clock.now + (life or math.inf)))
    world.met.add("corrected" if changes else "approved")


async def _unsnag(world, desk, hold):
    if world.random.random() < 0.5:
        return await person.give_up(world, desk, hold)
    accepts = hold.kind == "residue"  # otherwise it is to be tried again
    world.judge.accepted.update([hold.effect_id] * accepts)
    await desk.resolve(None, hold.effect_id, accepts, [], "operator")
