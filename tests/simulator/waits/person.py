"""The grid's operator, who also lets work go on that has outlived several workers."""

import contextlib

from onceward import Invalid
from onceward._core.effect.contract import SIGNAL

from .. import person
from .program import until


async def abort(site, job):
    await until(lambda: job.id in site.world.judge.begun)
    await person.abort(site, job)


async def decide(world, desk, hold):
    world.judge.held(hold.kind, hold.reason)
    if hold.kind == "crashed":
        with contextlib.suppress(Invalid):
            await desk.go_on("shop", hold.effect_id or hold.workflow_ids[0], "operator")
    elif hold.effect_id and hold.kind != "stalled" and hold.tool != SIGNAL.tool:
        await person.decide(world, desk, hold)
