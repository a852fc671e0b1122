"""A model's workflows. Each call is one turn of a block, so any gateway can take the next."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from ..._core.dedup import dedup
from ..._core.dedup.open_blocks import OPEN_BLOCKS, WORKFLOW, OpenBlocks
from ..._core.effect import sharing
from ..._core.errors import Aborted, Conflict, Error, Invalid
from ..._core.isolation.profiles import PROFILES, UNKNOWN_SAFE, Policy
from ..._core.records.identity import Request, canonical, digest, shorten
from ..._core.records.types import Json, Record
from ..._core.workflow.opening import Opening
from ..._core.workflow.outcome import Ending, cause_of
from ..._core.workflow.state import Workflow
from ..ports import Call, Caller
from ..stream import Draft, Stream
from ..worker import Worker
from ..workflow import staging
from ..workflow.run import Run
from ..workflow.undo import abort_from_outside
from .kin import Kin
from .series_notes import Write

PREFIX = "mcp-"
MOST_CLIENTS = 1000  # whose lists are kept in memory


class Terms(NamedTuple):
    """The user's settings for them."""

    enabled: bool
    deadline: float
    require: Sequence[str]


class ClientBlocks:
    """Runs on the runtime's loop. Whoever knows a workflow's id can use it."""

    def __init__(self, worker: Worker, terms: Terms) -> None:
        self._worker = worker
        self._deadline = terms.deadline
        self._policy = Policy(
            tuple(p for p in PROFILES if p in terms.require and p != UNKNOWN_SAFE)
        )
        self._enabled = terms.enabled
        self._lists: dict[str, Stream[OpenBlocks]] = {}  # by client

    async def begin(self, client: str, caller: Caller) -> str:
        id = PREFIX + secrets.token_hex(10)
        run = await self._worker.workflows.enter(Caller(), self._opening(id))
        await self._worker.workflows.leave(Caller(), run, Ending("suspended"))
        if not caller.gone:
            await self._relist(client, await self._read(client), id)
        return id

    async def open_for(self, client: str) -> list[str]:
        """Those that any gateway has begun for the client."""
        if not self._enabled:
            return []
        listed = await self._read(client)
        if not all(listed.values()):
            await self._relist(client, listed)
        return [id for id, is_open in listed.items() if is_open]

    def _list(self, client: str) -> Stream[OpenBlocks]:
        name = OPEN_BLOCKS + digest(self._worker.app, client)
        if len(self._lists) >= MOST_CLIENTS:
            self._lists.clear()
        return self._lists.setdefault(client, self._worker.store.named(name))

    async def _read(self, client: str) -> dict[str, bool]:
        """Each workflow on the client's list, and whether it is still open."""
        store, stream, found = self._worker.store, self._list(client), {}
        await store.follow(stream)
        for id in stream.state.ids:
            workflow = await self._worker.desk.workflow(self._worker.app, id)
            found[id] = workflow is not None and workflow.state.phase == "open"
        return found

    async def _relist(self, client: str, listed: dict[str, bool], *new: str) -> None:
        stream = self._list(client)

        def decide(draft: Draft) -> None:
            before = draft.state(stream).ids
            ids = [*(id for id in before if listed.get(id, True)), *new]
            if tuple(ids) != before:
                draft.add(stream, Record("listed", "", {"ids": ids}))

        await self._worker.store.change([stream], decide, fenced=False)

    async def require_outside(self, client: str, tool: str) -> None:
        """A write that was meant for a workflow, and made outside it, would outlast its abort."""
        if ids := await self.open_for(client):
            raise Invalid(
                f"{tool} was not sent: the workflow {ids[-1]} is open, and the call does not say "
                f'whether it belongs to that. Give "{WORKFLOW}": "{ids[-1]}", or "{WORKFLOW}": '
                '"none" for a write that no abort will undo.'
            )

    @contextlib.asynccontextmanager
    async def turn(self, id: str) -> AsyncIterator[Run]:
        run = await self._enter(id)
        try:
            yield run
        finally:
            await self._worker.workflows.leave(Caller(), run, Ending("suspended"))

    async def end(self, id: str, abort_by: str | None) -> None:
        """Commits it, or aborts it. Its status tells how that went."""
        ending = Ending("returned")
        if abort_by is not None:
            ending = Ending("raised", error=Error(f"{abort_by} aborted it"))
            await self._call_off(id, ending)
        with contextlib.suppress(Aborted):
            await self._worker.workflows.leave(Caller(), await self._enter(id), ending)

    async def _call_off(self, id: str, ending: Ending) -> None:
        """A commit that is held can still be given up, unless a part of its release is out."""

        def cause(workflow: Workflow) -> Json:
            if workflow.phase != "committing":
                return None
            if workflow.owner or (
                workflow.own_hold and workflow.own_hold.kind in ("refused", "expired")
            ):
                raise Conflict(
                    f"The workflow {id} was not aborted: it is committing, and only an operator "
                    "can give it up now. Tell the user."
                )
            return cause_of(ending.error or Error())

        stream = await self.require_ours(id)
        if stream.state.phase == "committing":
            await abort_from_outside(self._worker.store, stream, "its client", cause)

    async def require_ours(self, id: str) -> Stream[Workflow]:
        desk = self._worker.desk
        if id.startswith(PREFIX) and (stream := await desk.workflow(self._worker.app, id)):
            return stream
        raise Invalid(
            f"There is no workflow {shorten(id, 80)!r}, so nothing was sent. Use the id that "
            "onceward_begin gave."
        )

    async def _enter(self, id: str) -> Run:
        await self.require_ours(id)
        return await self._worker.workflows.enter(Caller(), self._opening(id))

    def _opening(self, id: str) -> Opening:
        return Opening(id, None, deadline=self._deadline, policy=self._policy)


async def stage(run: Run, write: Write, kin: Kin) -> Json:
    """Gives its quote, if it has one. Unless it has a key, it repeats only what was staged last."""
    request, staged = write.request, [item.request for item in run.workflow.staged.values()]
    if write.arrival.identity == "fingerprint" and staged and _is_same_call(staged[-1], request):
        request = write.request = request._replace(key=staged[-1].key, args=staged[-1].args)
    elif request.key is None:
        key = f"{write.entry.fingerprint[:12]}-{run.effects.token()}"
        request = write.request = request._replace(key=key)
    stream = run.key(run.effects.name(request))
    await run.store.refresh([stream])
    if stream.state.latest and not sharing.is_free(stream.state):
        kin.require_own(stream.state.latest)
    quote = None
    if request.contract.quote:
        quote = (await staging.quote(run, Call(request, None))).result.get("reply")
    before = len(run.workflow.staged)
    write.live = None  # its client will be gone by the commit
    await staging.stage(run, write)
    write.is_repeat = len(run.workflow.staged) == before
    return quote


def _is_same_call(one: Request, other: Request) -> bool:
    bare = {canonical(dedup.without_tokens(request.args)[0]) for request in (one, other)}
    return one.contract.tool == other.contract.tool and len(bare) == 1
