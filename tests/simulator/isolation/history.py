"""A schedule's history. All that the checker is to hold the runtime to comes from elsewhere."""

from onceward._core.records.identity import effect_id_in
from onceward._lab.chaos.provider import operation

from .plan import OPTIONAL_PROFILES, account_of

_RUNTIMES_CLAIMS = ("resource", "provisional")


def events(world, recorded, commits):
    """`commits` has the trace of each committed job."""
    plan, entries = world.plan, world.provider.entries
    found = [{"event": "profile", "require": list(OPTIONAL_PROFILES)}, *world.reactions.values()]
    for tool, origin in plan.origin.items():
        if origin.commutes:
            found.append({"event": "commute", "tool": tool, "group": origin.commutes})
    for event in recorded:
        kind, event = event["event"], {k: v for k, v in event.items() if k not in _RUNTIMES_CLAIMS}
        if kind == "attempt" and plan.contract(event["tool"]).confirm:
            event["provisional"] = True
        elif kind == "externalize":
            request, origin = entries[event["instance"] - 1].request, plan.origin[event["tool"]]
            if origin.tool in plan.contended and plan.contract(request.tool) is not origin.undo:
                event["resource"] = account_of(request.order)
        elif kind == "commit" and (trace := commits.get(event["workflow"].partition(":")[2])):
            found += _declared(world, event, trace)
        found += [] if kind == "commute" else [event]
    return found


def needs(plan, trace):
    for tool, order in trace["needs"]:
        yield tool, order
        if confirm := plan.contract(tool).confirm:
            yield confirm.tool, order


def _declared(world, commit, trace):
    # To require an operation is to ask for all of its effects, even those that others had undone.
    requests = (entry.request for entry in world.provider.entries if entry.standing)
    standing = {(request.tool, request.order): request.id for request in requests}
    for need in needs(world.plan, trace):
        id = standing.get(need)
        what = {"effect": effect_id_in(id)} if id else {"operation": operation(*need)}
        yield commit | {"event": "required", **what}
    for receipt in (*trace["rests_on"], *(r for _, seen in trace["saw"] for r in seen)):
        if receipt not in world.lapsed:  # residue is there for all to see, and nobody's to keep
            id = effect_id_in(world.provider.entries[receipt - 1].request.id)
            yield commit | {"event": "depend", "on": id}
