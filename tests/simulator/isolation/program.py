"""The user's side: plays a job's steps through the app's own code for parts and recorded steps.

A workflow returns its trace, so each commit holds the program's word on what it needed and saw.
"""

import asyncio
import contextlib
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from onceward import Aborted, Conflict, Held, Refused, Stale, Unavailable
from onceward._app import nesting
from onceward._app.execute.calling import Do, play_async
from onceward._app.scope import InWorkflow, branch_out, scope, strand
from onceward._app.step import recorded
from onceward._core.isolation.profiles import Policy
from onceward._core.records.identity import Request
from onceward._core.workflow.opening import Opening
from onceward._core.workflow.outcome import Answer, Ending
from onceward._runtime.ports import Call, Caller
from onceward._runtime.session import WorkflowSession

from ..program import COME_BACK_IN, LIVE, answer_early, served
from .plan import (
    LARGE,
    WAIT,
    DependOn,
    Nest,
    Pause,
    Race,
    Read,
    Together,
    Write,
    account_of,
    amount_of,
)

AS_IT_IS = SimpleNamespace(try_store=lambda value: (value, None), restore=lambda value: value)


class Host:
    """In place of the thread that serves an app's callers."""

    def __init__(self, site):
        self.post = site.process.call_soon
        self.answer = partial(answer_early, site)
        self._worker = site.worker

    def ask(self, work, caller):
        return served(work(self._worker), caller)


def request(world, step, **more):
    contract, amount = world.plan.contract(step.tool), amount_of(step.order)
    asks = contract.approval == "always" or (contract.approval and amount >= LARGE)
    return Request(
        contract,
        step.order if step.keyed else None,
        {"order": step.order, "amount": amount, **more},
        resource=contract.resource and account_of(step.order),
        approval="its tool asks for one" if asks else None,
        fixed=("order",),
    )


def _trace():
    return {
        "needs": [],  # tools with an order
        "unreleased": [],  # those of them that wait for the commit
        "saw": [],  # accounts, each with the receipts that a read showed
        "rests_on": [],  # receipts that a shared effect was built on
        "after": [],  # jobs
    }


class Scene(NamedTuple):
    """A workflow, or one of its parts, as it is being played."""

    site: object
    job: object
    policies: tuple
    trace: dict
    given: list | None  # the receipts of the outermost workflow's undoable calls; None in a part
    racing: bool = False  # it is in a branch, which may lose

    def part(self, **changes):
        return self._replace(trace=_trace(), given=None, **changes)

    def absorb(self, trace):
        for name, items in trace.items():
            self.trace[name] += items


async def _play(scene, steps):
    for number, step in enumerate(steps):
        # After a held speculation, the next of its size is taken for the same call again.
        races = [len(s.branches) for s in steps[number:] if isinstance(s, Race)]
        is_followed = isinstance(step, Race) and races.count(races[0]) > 1
        try:
            await _STEPS[type(step)](scene, step)
        except Held:
            if is_followed or not scene.job.swallows:
                raise
            # The later call stands in for this one now, but is a second one on a re-run.
            if any(_calls(step) & _calls(later) for later in steps[number + 1 :]):
                scene.site.world.grounds.may_diverge.add(scope.get().session.id)
    return scene.trace


def _calls(step):
    if isinstance(step, Nest):
        return {step.job.id}
    writes = step.writes if isinstance(step, Together) else [step]
    return {write[:2] for write in writes if isinstance(write, Write)}


async def _workflow(scene):
    grounds, outermost = scene.site.world.grounds, scope.get().session.id
    try:
        await _play(scene, scene.job.steps)
    except Exception as error:
        grounds.raised(outermost, scene.job.id, error)
        raise
    if scene.job.gives_up:
        grounds.decide(scene.job.id)
        raise ValueError("as planned")
    if scene.job.budget is not None:
        await _check(scene)
    return scene.trace


async def _check(scene):
    inside, world = scope.get(), scene.site.world
    whole = await inside.session.unreleased(inside.caller())
    if whole is None:
        return
    shown = [(item.request.contract.tool, item.request.args["order"]) for item in whole.unreleased]
    current = world.judge.workflow(inside.session.id)
    if (current.run, current.phase) == (
        inside.session._run.token,
        "open",
    ):  # else the check has no say
        world.judge.checked(scene, shown)
    if sum(amount_of(order) for _, order in shown) > scene.job.budget:
        world.met.add("veto")
        world.grounds.decide(scene.job.id)
        raise Refused("the check vetoed the commit")


async def _read(scene, step):
    inside, contract = scope.get(), scene.site.world.plan.contract(step.tool)
    scene.site.world.grounds.touching(inside.session.id, step.account)
    args = {"order": step.account}
    call = Call(Request(contract, None, args, resource=contract.resource and step.account), LIVE)
    call.frame = inside.frame

    def read(slot):
        answer = yield inside.session.read(call, slot)
        return answer.result

    seen = await play_async(recorded(inside, f"tool:{step.tool}", args, (), AS_IT_IS, read))
    scene.trace["saw"].append([step.account, seen])
    return seen


async def _write(scene, step):
    read = Read(scene.site.world.plan.reader, account_of(step.order))
    base = await _read(scene, read) if step.updates else None
    try:
        return await _ask(scene, step, base)
    except Stale:
        if not scene.job.rereads:
            raise
    scene.trace["saw"] = [seen for seen in scene.trace["saw"] if seen[0] != read.account]
    base = await _read(scene, read)
    try:
        await _ask(scene, step, base if step.updates else None)
    except Stale:
        scene.site.world.judge.problems.append(f"stale again: {step} after reading anew")
        raise
    scene.site.world.met.add("written after a stale read")


async def _ask(scene, step, base):
    inside, world = scope.get(), scene.site.world
    call = Call(request(world, step, base=base) if step.updates else request(world, step), LIVE)
    call.frame, contract = inside.frame, call.request.contract
    if not step.staged:
        call.branch = branch_out(inside, step.tool, call.request.args)
    world.judge.asking(inside.session._run, scene, step)
    world.grounds.asking(inside.session.id, scene, step)
    world.grounds.touching(inside.session.id, account_of(step.order))
    with contextlib.suppress(*[Refused] * step.optional):
        answer = await (inside.session.stage if step.staged else inside.session.call)(call)
        scene.trace["needs"].append([step.tool, step.order])
        if step.staged or contract.confirm:
            scene.trace["unreleased"].append([step.tool, step.order])
        if answer:
            world.judge.answered(step, call, answer.result)
            scene.trace["rests_on"] += world.judge.premises(
                inside.session._run, step, call.effect_id
            )
            if contract.undo and scene.given is not None:
                scene.given.append(answer.result)


async def _together(scene, step):
    await asyncio.gather(*(_write(scene, write) for write in step.writes))


async def _pause(_, step):
    await asyncio.sleep(step.seconds)


async def _depend(scene, step):
    inside, world = scope.get(), scene.site.world
    other = world.jobs.get(step.job)
    if other is None or other.form == "bare" or other.id == inside.session.id:
        return
    world.grounds.touching(inside.session.id, step.job)
    while not world.judge.workflow(step.job).number:
        await asyncio.sleep(0.1)
    await inside.session.depend_on(inside.caller(), step.job, WAIT)
    scene.trace["after"].append(step.job)


async def _nest(scene, step):
    job, ran = step.job, []
    scene.site.world.grounds.nesting(scope.get().session.id, scene.job.id, step)
    part = scene.part(job=job, policies=(*scene.policies, job.policy))

    def body(_):
        ran.append(True)
        return Answer((yield Do(lambda: _workflow(part))))

    opening = _opening(job)._replace(keyed=step.keyed)
    with contextlib.suppress(*[Aborted] * step.optional):
        answer = await play_async(nesting.nest(scope.get(), opening, job.policy, body))
        scene.absorb(answer.result if ran else answer.result | {"unreleased": []})


async def _race(scene, step):
    grounds, outermost = scene.site.world.grounds, scope.get().session.id

    async def branch(part, number):
        try:
            return await _play(part, step.branches[number])
        except Exception as error:
            grounds.branch_raised(outermost, scene.job.id, step, number, error)
            raise

    branches = [partial(branch, scene.part(racing=True), n) for n in range(len(step.branches))]
    choose = (lambda traces: traces[-1]) if step.chooses else None
    scene.absorb(await nesting.speculate(scope.get(), branches, choose))
    scene.site.world.met.add("branch won")


_STEPS = {
    Write: _write,
    Together: _together,
    Read: _read,
    Pause: _pause,
    DependOn: _depend,
    Nest: _nest,
    Race: _race,
}


async def _body(site, run, job):
    scope.set(InWorkflow(None, WorkflowSession(Host(site), run), strand()))
    try:
        trace = await _workflow(Scene(site, job, (job.policy,), _trace(), []))
    except Exception as error:
        return Ending("raised", error=error)
    finally:
        scope.set(None)
    site.world.judge.returned.add(job.id)
    return Ending("returned", Answer(trace))


class Function:
    version, needs_thread = 1, False

    def __init__(self, site):
        self._site = site

    def start(self, run, args, live, done):
        job = self._site.world.jobs[args["job"]]
        run.root.policies = (job.policy,)
        task = asyncio.create_task(_body(self._site, run, job))
        task.add_done_callback(lambda _: task.cancelled() or done(task.result()))
        return task.cancel


async def client(site, job):
    """Comes back until the job has ended."""
    while True:
        try:
            return await _FORMS[job.form](site, job)
        except (Aborted, Refused):
            return
        except Conflict as conflict:
            if "did not go out as asked" in str(conflict):
                return
            if job.form != "block":  # a block may have another turn inside it
                raise
        except (Held, Unavailable):
            if job.form == "function" and not job.retried and job.id != "shared":
                return
        await asyncio.sleep(COME_BACK_IN * site.world.random.uniform(0.5, 1.5))


def _opening(job):
    return Opening(job.id, "book", {"job": job.id}, policy=Policy(job.policy.require))


async def _function(site, job):
    call = site.worker.workflows.call
    try:
        await call(Caller(), _opening(job), None)
    except Aborted:
        if job.retried and site.world.judge.workflow(job.id).number == 1:
            await call(Caller(), _opening(job)._replace(retry=True), None)


async def _started(site, job):
    await site.worker.workflows.start(Caller(), _opening(job))
    site.worker.hurry()


async def _block(site, job):
    workflows = site.worker.workflows
    run = await workflows.enter(Caller(), Opening(job.id, None, policy=job.policy))
    await workflows.leave(Caller(), run, await _body(site, run, job))


async def _bare(site, job):
    step, judge = job.steps[0], site.world.judge
    call = Call(request(site.world, step), LIVE)
    judge.calling(job, step)
    site.world.grounds.calling(job, step)
    answer = await site.worker.effects.call(call)
    judge.answered(step, call, answer.result)


_FORMS = {"function": _function, "started": _started, "block": _block, "bare": _bare}
