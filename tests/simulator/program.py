"""The user's side: workflow code, and the clients that call it."""

import asyncio
import contextlib
from functools import partial

from onceward import Aborted, Conflict, Held, Refused, Unavailable
from onceward._core.records.identity import Request, workflow_stream
from onceward._core.workflow.opening import Opening
from onceward._core.workflow.outcome import Answer, Ending
from onceward._runtime.ports import Call, Caller
from onceward._runtime.workflow.asking import ask
from onceward._runtime.workflow.staging import stage

from .plan import DEADLINE

LIVE = object()
COME_BACK_IN = 0.7


async def served(work, caller):
    """As in an app, the runtime's work goes on when its caller is cancelled."""
    caller.waiting = asyncio.Future()
    asyncio.ensure_future(work).add_done_callback(partial(_pass_on, caller.waiting))
    try:
        return await caller.waiting
    except asyncio.CancelledError:
        caller.leave()
        raise


def _pass_on(waiting, work):
    error = asyncio.CancelledError() if work.cancelled() else work.exception()
    if not waiting.done():
        waiting.set_exception(error) if error else waiting.set_result(work.result())


def answer_early(site, call, answer):
    if not call.waiting.done():
        call.is_early = True
        site.world.judge.answered_early(site, call, answer.result)
        call.waiting.set_result(answer)


def request(world, step):
    key = step.order if step.keyed else None
    return Request(world.plan.contract(step.tool), key, {"order": step.order})


def _call(site, step):
    return Call(request(site.world, step), LIVE)


async def _do(site, run, job, step):
    call = _call(site, step)
    call.answer_early = None if job.concurrent else partial(answer_early, site)
    caught = [Refused] * step.optional + [Held] * job.swallows
    with contextlib.suppress(*caught):
        try:
            answer = await served((stage if step.staged else ask)(run, call), call)
        except Held:
            if job.swallows and job.form == "block":
                site.world.grounds.unseen.add((job.id, step))
            raise
        if answer:
            site.world.judge.answered(step, call, answer.result)


async def _body(site, run, job):
    """How the function or the block ends."""
    try:
        if job.concurrent:
            await asyncio.gather(*(_do(site, run, job, step) for step in job.steps))
        else:
            for step in job.steps:
                await _do(site, run, job, step)
        if job.gives_up and job.id not in site.world.retrying:
            site.world.grounds.decide(job.id)
            raise ValueError("as planned")
    except Exception as error:
        return Ending("raised", error=error)
    return Ending("suspended" if job.abandoned else "returned", Answer(job.id))


class Function:
    version, needs_thread = 1, False

    def __init__(self, site):
        self._site = site

    def start(self, run, args, live, done):
        async def play():
            done(await _body(self._site, run, self._site.world.jobs[args["job"]]))

        return asyncio.create_task(play()).cancel


async def client(site, job):
    """Comes back until the job has ended, or is in the workers' hands."""
    while True:
        try:
            return await _FORMS[job.form](site, job)
        except (Aborted, Refused):
            return
        except (Held, Unavailable):
            if job.form == "function" and not job.retried:
                return
        except Conflict:
            if job.form != "block":  # a block may have another turn inside it
                raise
        await asyncio.sleep(COME_BACK_IN)


def _opening(job):
    return Opening(job.id, "book", {"job": job.id})


async def _function(site, job):
    try:
        await site.worker.workflows.call(Caller(), _opening(job), None)
    except Aborted:
        facts = site.world.database.log[workflow_stream("shop", job.id)]
        if job.retried and sum(fact.record.kind == "begun" for fact in facts) == 1:
            site.world.retrying.add(job.id)
            await site.worker.workflows.call(Caller(), _opening(job)._replace(retry=True), None)


async def _started(site, job):
    await site.worker.workflows.start(Caller(), _opening(job))
    site.worker.hurry()


async def _block(site, job):
    opening = Opening(job.id, None, deadline=DEADLINE if job.abandoned else 3600.0)
    run = await site.worker.workflows.enter(Caller(), opening)
    await site.worker.workflows.leave(Caller(), run, await _body(site, run, job))


async def _bare(site, job):
    call = _call(site, job.steps[0])
    answer = await site.worker.effects.call(call)
    site.world.judge.answered(job.steps[0], call, answer.result)


_FORMS = {"function": _function, "started": _started, "block": _block, "bare": _bare}
