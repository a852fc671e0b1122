"""A workflow's use of resources: it reads freely, and writes only while it holds one."""

import asyncio
import contextlib
from collections.abc import Iterator

from ..._core.errors import Held, Refused, Stale, Unavailable
from ..._core.isolation.profiles import vetted
from ..._core.isolation.resource import workflow_of
from ..._core.records import on_workflow
from ..._core.records.identity import digest, given, shorten
from ..._core.workflow.frame import Frame
from ..._core.workflow.outcome import Answer
from ..._core.workflow.state import Staged
from ..ports import Call
from ..stream import Draft
from . import abandoned_work, dependencies, news, waiting, write_conflicts
from .run import Run

READ_TRIES = 5

_NO_TURN = contextlib.nullcontext("")


def turn(run: Run, frame: Frame, item: Staged) -> contextlib.AbstractContextManager[str]:
    """Names this try at a write. The name is empty if there is no resource to wait for."""
    resource = item.request.resource
    return _NO_TURN if resource is None else _turn(run, frame, item, resource)


@contextlib.contextmanager
def _turn(run: Run, frame: Frame, item: Staged, resource: str) -> Iterator[str]:
    """A try that was stale stays so, or a re-run would go another way."""
    slot = frame.slots.take(digest("turn", frame.identity(item.name)))
    if message := run.workflow.stale.get(slot):
        run.replayed = run.replayed.spoiled(resource, frame.part)
        raise Stale(message, workflow_id=run.id)
    try:
        yield slot
    except (Held, Unavailable):
        frame.slots.give_back(slot)
        raise


async def acquire(run: Run, call: Call, turn: str, slot: str = "") -> None:
    """Returns once the workflow holds the call's resource, which it then does until it ends.

    `slot` is that of a write which goes out at once.
    """
    contract, name = call.request.contract, call.request.resource or ""
    resources, party = run.effects.resources, run.workflow.party
    stream, part = resources.stream(name), (call.frame or run.root).part

    def shared_with() -> str | None:
        """A write that rests on a read commutes with nothing."""
        return contract.commutes if _oldest_read(run, name, part) is None else None

    def queue(draft: Draft) -> bool:
        workflow = run.admit(draft, call)
        resource, group = draft.state(stream), shared_with()
        if not (resource.holds(party, group) or resource.queue.get(party, "") in (None, group)):
            draft.add(run.stream, on_workflow.WANTS("", {"resource": name}))
            resources.add(draft, stream, resources.queued(name, party, group, workflow.begun))
        return draft.state(stream).holds(party, group)

    def told() -> tuple[str, str, str]:
        ahead = [(workflow_of(p) or (p,))[0] for p in stream.state.ahead_of(party)]
        reason = (
            f"{contract.tool} has not been sent: the workflow {run.id} waits for its turn at "
            f"{shorten(name)!r}, which is held by {shorten(', '.join(ahead))}."
        )
        return "resource", reason, "It can go on once the work ahead of it has ended."

    call.patience = max(call.patience, contract.wait)
    run.waiting[call] = name, part
    try:
        while not await run.store.change([run.stream, stream], queue):
            await waiting.for_turn(run, call, stream, contract.wait, told)
            if stream.state.holds(party, shared_with()):
                # Only the workflow's end takes a claim away, and its next write would meet that.
                run.require_open(run.stream.state, call)
                break
    finally:
        del run.waiting[call]
    since = stream.state.holders[party].since if party in stream.state.holders else 0
    version = _oldest_read(run, name, part)
    overtaken = write_conflicts.overtaken(run, name, part) or _has_lost_a_race(run, call, name)
    if (version is not None and version < since) or overtaken:
        raise await _stale(run, call, turn, name, part)
    if slot:
        run.races.write(name, call.strand, slot)


def _has_lost_a_race(run: Run, call: Call, name: str) -> bool:
    workflow = run.workflow
    asks = (workflow.asks.get(slot) for slot in run.races.unseen(name, call.strand, workflow.asks))
    return any(
        ask is None
        or not (workflow.parts.dropped(ask.part) or run.effect(ask.effect_id).state == "refused")
        for ask in asks
    )


async def _after_own_writes(run: Run, call: Call, name: str) -> None:
    """A read would otherwise count as having seen a write that is still on its way."""
    for other, done in list(run.pending.items()):
        if other.request.resource == name and other not in run.waiting and not call.gone:
            await asyncio.shield(done)


def _oldest_read(run: Run, name: str, part: str) -> int | None:
    """A function knows only what this run has been given. A block remembers its earlier turns."""
    workflow = run.workflow
    known = (run.replayed, workflow.reads) if run.is_block else (run.replayed,)
    counting = (read for reads in known for read in reads.counting(name, part, workflow.parts))
    return min((read.version for read in counting), default=None)


async def _stale(run: Run, call: Call, turn: str, name: str, part: str) -> Stale:
    resource, version = run.effects.resources.stream(name).state, _oldest_read(run, name, part)
    since = resource.version if version is None else version
    what = await news.writes_since(run.store, resource, since, call.request.tenant)
    message = (
        f"{call.request.contract.tool} was not sent: other work has changed {shorten(name)!r} "
        f"since this workflow read it.{what} Read it again, and write on that; nothing else can "
        "change it now."
    )
    body: on_workflow.Stale = {
        "slot": turn,
        "resource": name,
        "message": message,
        "mark": _mark(run),
        "part": part,
    }
    await run.record(call, on_workflow.STALE("", body))
    run.replayed = run.replayed.spoiled(name, part)
    return Stale(message, workflow_id=run.id)


def _landed(run: Run, name: str) -> int:
    """How many of the workflow's requests a read of the resource that begins now is sure to see."""
    writing = any(other.request.resource == name for other in run.pending)
    effects = (run.effect(ask.effect_id) for ask in run.workflow.asks.values() if writing)
    under_way = (n for n, e in enumerate(effects) if e.resource == name and not e.resolved)
    return next(under_way, len(run.workflow.asks))


def _mark(run: Run) -> int:
    workflow = run.workflow
    return len(workflow.asks) + len(workflow.staged) + len(run.staged)


async def read(run: Run, call: Call, slot: str) -> Answer:
    """Notes the resource's version, and whose uncommitted writes the read may have seen."""
    frame, request, call.reads = run.receive(call), call.request, True
    vetted(request, frame.policies, False, run.id)
    if not (name := request.resource) or run.token is None:
        return await run.effects.read(call)
    with run.needing(frame, slot):
        run.require_nothing_skipped(frame, slot)
        await abandoned_work.clear(run)
    stream = run.effects.resources.stream(name)
    await _after_own_writes(run, call, name)
    for _ in range(READ_TRIES):
        await run.store.refresh([stream])
        await run.effects.resources.tidy(stream)
        before = stream.state
        past = await dependencies.undone_in(run, before)
        run.require_no_rival(run.workflow, request, frame.part)
        asks = _landed(run, name)
        try:
            answer: Answer | Refused = await run.effects.read(call)
        except Refused as refusal:  # that there is nothing to read is a reading too
            answer = refusal
        await run.store.refresh([stream])
        if stream.state.setbacks == before.setbacks:
            break  # else it may have seen a write that is undone by now
    else:
        raise Stale(
            f"{request.contract.tool} kept meeting writes to {shorten(name)!r} that were then "
            "undone. Read it again.",
            workflow_id=run.id,
        )
    run.require_no_rival(run.workflow, request, frame.part)
    identity = digest(request.contract.tool, given(request.args, request.defaulted))
    read = on_workflow.READ(
        "",
        {
            "slot": slot,
            "resource": name,
            "read": identity,
            "version": before.version,
            "part": frame.part,
            "asks": asks,
        },
    )
    rests_on = dependencies.of_read(run, call, stream.state, past, _mark(run))
    if not frame.checking:  # no write rests on what a check reads
        await run.record(call, read, *rests_on)
        run.replayed = run.replayed.after(read.body, run.workflow.parts)
        run.races.read(name, call.strand, asks)
    elif rests_on:
        await run.record(call, *rests_on)
    if isinstance(answer, Refused):
        raise answer
    return answer
