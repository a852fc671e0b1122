"""Whether a workflow had reason to end as it did, and what it met on the way."""

from onceward._core.records.identity import workflow_stream

from ..plan import LONG

_ALWAYS = (
    "as planned",
    "declined",
    "unauthorised",
    "vetoed",
    "denied it",
    "operator",
    "only reads",
)
_MET = {
    "committed": "commit",
    "aborted": "abort",
    "residue": "residue",
    "staged": "staged",
    "stale": "stale read",
    "depends": "dependency",
    "discarded": "part discarded",
}
_CAUSES = {
    "deadlock": "abort: deadlock",
    "it rests on": "abort: dependency lost",
    "is about to": "abort: reservation expired",
    "would break": "abort: unsafe",
}


def was_cut_off(facts):
    committing = False
    for kind, _, body in (fact.record for fact in facts):
        if committing and kind == "aborting" and body.get("by") == "operator":
            return True
        committing = kind == "committing" or (committing and kind != "begun")
    return False


def _reasons(world):
    plan, jobs = world.plan, world.jobs.values()
    yield from _ALWAYS
    if not plan.orderly:
        yield from ["deadlock"] * (not plan.only_shares)
        yield from ("may lose", "may yet be undone", "Call it once", "kept meeting")
        yield "follows a staged"
    if any(job.policy.require or job.policy.tools for job in jobs):
        yield from ("would break", "may only be staged", "not among")
    if not all(job.rereads for job in jobs):
        yield "since this workflow read it"
    if any((contract.expires_in or LONG) < LONG / 10 for contract in plan.contracts):
        yield "has expired"
    if "corrected" in world.met:
        yield from ("did not go out as asked", "was approved with other arguments")
    for job in jobs:
        facts = world.database.log.get(workflow_stream("shop", job.id), ())
        kinds = [fact.record.kind for fact in facts]
        yield from [f"it rests on {job.id}, which aborted"] * ("aborting" in kinds)
        yield from [f"it rests on {job.id}, which discarded"] * ("discarding" in kinds)
        yield from [f"workflow {job.id} gave up"] * ("residue" in kinds)  # it is not run anew
        yield from ["base was"] * (kinds.count("begun") > 1)  # what an earlier run left


def faults(world, job, facts):
    records = [fact.record for fact in facts]
    world.met.update(_MET[kind] for kind, _, _ in records if kind in _MET)
    for kind, _, body in records:
        if kind == "aborting":
            message = body["cause"]["message"]
            world.met.update(name for words, name in _CAUSES.items() if words in message)
            part = any("parent" in record.body for record in records if record.kind == "begun")
            if not part and not any(reason in message for reason in _reasons(world)):
                yield f"needless abort: {job.id}: {body['cause']}"
        elif kind == "committed" and job.gives_up:
            yield f"wrong commit: {job.id} was to give up"
        elif kind == "begun" and body.get("parent"):
            world.met.add("nested with a key")
        elif kind == "asked" and body["slot"].endswith(":confirm"):
            world.met.add("confirm")
