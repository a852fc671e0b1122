"""An operator who reads the server's record, and resolves truthfully what no worker can."""

from onceward._core.records.identity import effect_id_in

SLOW = 5.0  # for which a contract is left to end a hold by itself


async def decide(world, desk, hold):
    first_seen = world.holds_seen.setdefault((hold.kind, hold.effect_id), world.clock.now)
    if (
        hold.kind == "unsent"
        and world.plan.door == "adapter"
        and world.clock.now > first_seen + SLOW
    ):
        # Only its own call can send it, and its conversation has gone on without that.
        world.note(f"operator: gives up {hold.effect_id}")
        world.met.add("operator: gave up")
        return await desk.abort("shop", hold.effect_id, "operator")
    if hold.kind != "unknown" or world.is_on_its_way(hold.effect_id):
        return
    tool = world.judge.wish_of(hold.effect_id).tool
    acts = [act for act in world.servers.acts if effect_id_in(act.id) == hold.effect_id]
    takes = SLOW if tool.has("lookup") or tool.has("dedupe") else world.plan.operator_takes
    if world.clock.now < first_seen + takes:
        return
    world.note(f"operator: {hold.effect_id} happened={bool(acts)}")
    world.met.add(f"operator: {'happened' if acts else 'did not happen'}")
    result = [act.receipt for act in acts[:1]]
    await desk.resolve(None, hold.effect_id, bool(acts), result, "operator")
