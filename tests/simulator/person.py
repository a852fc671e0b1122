"""An operator who reads the provider's records, and decides only what no worker can."""

import asyncio
import contextlib

from onceward import Conflict, Invalid
from onceward._core.records.identity import effect_id_in

from .plan import SHORT

LOOKS_EVERY = 0.4


async def attend(site):
    world, desk = site.world, site.worker.desk
    while True:
        await asyncio.sleep(LOOKS_EVERY)
        lines, now = world.database.index.values(), world.clock.now
        if any(line.held_at is not None and line.held_at <= now for line in lines):
            for hold in await desk.holds(None):
                with contextlib.suppress(Conflict):
                    await world.decide(site.worker.decisions, hold)


async def abort(site, job):
    await asyncio.sleep(job.aborted_at)
    id = job.id
    if job.form == "bare":
        request = site.world.program.request(site.world, job.steps[0])
        id = site.worker.effects.name(request) + "-1"
    too_late_or_early = contextlib.suppress(Conflict, Invalid)
    with too_late_or_early, site.world.grounds.deciding(job.id):
        await site.worker.decisions.abort(site.worker.app, id, "operator")


async def give_up(world, desk, hold):
    with world.grounds.deciding(hold.workflow_ids[0]):
        await desk.abort("shop", hold.workflow_ids[0], "operator")


async def decide(world, desk, hold):
    if hold.kind == "refused":
        return await give_up(world, desk, hold)
    if hold.kind in ("unsent", "dependency") or world.judge.flagged:
        return
    provider, now, effect = world.provider, world.clock.now, world.judge.stored(hold.effect_id)
    declined = world.declines(hold.tool, effect.args)
    if hold.kind == "unknown" and _ends_by_itself(world, effect, declined):
        return
    provider.land(now)
    entries = [
        entry
        for entry in provider.entries
        if effect_id_in(entry.request.id) == effect.id and (entry.standing or not entry.partial)
    ]
    # Whoever finds the effect has no reason to think of a request that a frozen worker holds.
    found = hold.kind == "unknown" and entries and world.plan.breaks_contract
    if world.is_on_its_way(effect.id) and not found:
        return
    # "It did not happen" would also cover a repeat that a worker makes meanwhile.
    repeats = effect.contract.idempotent or (effect.contract.dedupes_for or 0) > SHORT
    repeats = repeats and hold.kind == "unknown" and (effect.wanted or effect.revocable)
    if repeats and not (entries or declined):
        return
    for entry in [entry for entry in entries if entry.partial]:
        if hold.kind == "partial" and not entry.request.undoes and world.random.random() < 0.5:
            provider.remove(now, entry)
            entries.remove(entry)
        else:
            provider.complete(now, entry)
    world.note(f"operator: {hold.kind} {effect.id} happened={bool(entries)}")
    await desk.resolve(None, effect.id, bool(entries), [e.receipt for e in entries[:1]], "operator")


def _ends_by_itself(world, effect, declined):
    contract = effect.contract
    forgets = SHORT in (contract.dedupes_for, contract.retained_for)
    if forgets and world.clock.now < effect.created + 2.5 * SHORT:
        return True  # deciding sooner would hide what workers do once the provider has forgotten
    if not world.plan.heals(contract.tool) or contract.tool in world.may_need_a_person:
        return False
    if contract.lookup or contract.void:
        return True
    # Only repeats are left. An abort makes none that it could not undo, and a refusal speaks for
    # earlier attempts only where the provider has stored it.
    return (effect.wanted or effect.revocable) and not (declined and contract.idempotent)
