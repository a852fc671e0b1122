"""An operator who makes slips, but never says what is untrue of whether an effect happened."""

import contextlib

from onceward import Conflict, Invalid

from .. import person
from .plan import DEADLY, RENAMED

MISFITS = ({"amount": None}, {"by": "pigeon"}, {"amount": "lots"}, {"colour": "red"})
WAIT_FOR_CODE = ("bug", "failing", "diverged", "unasked", "stalled")


def _slips(world, odds):
    if slips := world.slips_left > 0 and world.random.random() < odds:
        world.slips_left -= 1
    return slips


class Careless:
    """Stands between the grid's operator and the runtime's decisions."""

    def __init__(self, world, desk):
        self._world, self._desk, self.abort = world, desk, desk.abort

    async def resolve(self, app, id, happened, result, by):
        world = self._world
        if result and _slips(world, 0.7):
            result = world.random.choice([[], [], ["ten"], [{"id": 1}], [None], [str(result[0])]])
            world.met.add(f"operator: {'a result that does not fit' if result else 'no result'}")
        world.judge.resolving(id, result)
        await self._desk.resolve(app, id, happened, result, by)
        # By a second "it did not", the effect may have been sent again.
        if happened and _slips(world, 0.3):
            world.met.add("operator: a decision repeated")
            await self._desk.resolve(app, id, happened, result, by)


async def decide(world, desk, hold):
    world.judge.held(hold)
    if _slips(world, 0.2):
        with contextlib.suppress(Conflict, Invalid):
            return await world.random.choice([_go_on, _go_on, _mistake])(world, desk, hold)
    elif hold.kind == "approval":
        await _review(world, desk, hold)
    elif hold.kind == "crashed":
        if _may_be_innocent(world):
            await _go_on(world, desk, hold)
    elif hold.kind == "result_lost":
        await _supply(world, desk, hold.effect_id)
    elif hold.kind == "unknown" and _was_garbled(world, hold.effect_id):
        await Careless(world, desk).resolve(None, hold.effect_id, False, [], "operator")
    elif hold.kind not in WAIT_FOR_CODE:
        await person.decide(world, Careless(world, desk), hold)


async def _supply(world, desk, id):
    receipts = [entry.receipt for entry in world.judge.entries_of(id) if not entry.partial]
    await Careless(world, desk).resolve(None, id, True, receipts[:1], "operator")


async def asked_for_result(site, id):
    """By a caller outside any workflow, who passes on the command that it was given."""
    with contextlib.suppress(Conflict):
        await _supply(site.world, site.worker.decisions, id)


def _was_garbled(world, id):
    """A correction that does not fit lets no repeat go out, so no repeat can end the doubt."""
    approval = world.judge.stored(id).approval
    return approval is not None and approval.replaced is not None


def _may_be_innocent(world):
    """Otherwise it is the right code that has to end the hold."""
    deadly = world.plan.change in DEADLY
    return world.deploys.are_over and (not deadly or world.stalls > 0)


async def _go_on(world, desk, hold):
    id = hold.effect_id if hold.kind == "crashed" else None
    id = id or world.random.choice([*hold.workflow_ids, *filter(None, [hold.effect_id])])
    world.note(f"operator: continues {id}, held as {hold.kind}")
    with world.grounds.letting_go(id):
        await desk.go_on("shop", id, "operator")
    world.met.add(f"operator: continued {hold.kind}")
    for job in hold.workflow_ids:
        world.judge.starting_over(job)


async def _mistake(world, desk, hold):
    """A decision that is meant for another hold."""
    world.met.add("operator: the wrong hold")
    if hold.kind != "approval" and hold.effect_id and world.random.random() < 0.5:
        return await desk.approve(None, hold.effect_id, "operator", {}, None)
    done = [id for id in world.judge.effects if world.judge.stored(id).state == "confirmed"]
    if done := [id for id in done if not world.is_on_its_way(id)]:
        id = world.random.choice(done)
        world.note(f"operator: says that {id} happened")
        await desk.resolve(None, id, True, [], "operator")


async def _review(world, desk, hold):
    id, changes = hold.effect_id, {}
    if world.random.random() < 0.1:
        world.grounds.denied.add((hold.tool.removesuffix(RENAMED), hold.args["order"]))
        return await desk.deny(None, id, "operator", "no")
    if _slips(world, 0.8):
        changes = world.random.choice(MISFITS)
        world.met.add("operator: a correction that does not fit")
    with contextlib.suppress(Invalid):
        for _ in range(1 + _slips(world, 0.2)):
            await desk.approve(None, id, "operator", changes, None)
