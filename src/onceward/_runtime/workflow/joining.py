"""What a workflow's request adds to the ledger, in one write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.records import on_effect, on_workflow
from ..._core.records.types import Record
from ..._core.workflow.state import Staged, Workflow
from ..effect.gate import Permit
from ..ports import ExtraWrite
from ..stream import Draft, Stream
from .run import Run


async def join(
    run: Run,
    slot: str,
    item: Staged,
    admit: Callable[[Draft], Workflow],
    send: bool = True,
    park: bool = False,
    after: int | None = None,
    send_by: float | None = None,
    extra: ExtraWrite | None = None,
    in_branch: bool = False,
) -> tuple[Effect, Permit | None]:
    """Records the request in the workflow, its effect and its resource, in one write."""
    name, request, _ = item
    joining = _Joining(run, slot, item, admit, park, after, send_by)
    joining.in_branch = in_branch
    others: list[Stream[Any]] = [run.stream]
    if joining.resource:
        others.append(joining.resource)
        if run.stream.state.party not in joining.resource.state.holders:
            await run.store.refresh([joining.resource])
    while True:
        try:
            return await run.effects.join(
                joining.stream,
                name,
                request,
                run.id,
                others,
                joining,
                run.stream.state,
                send,
                extra,
                run.ahead,
            )
        except _Unread as unread:
            keeper = run.other(str(unread))
            joining.keepers += (keeper,)
            await run.store.refresh([keeper])


class _Unread(Exception):
    """A decision needs the workflow with this id."""


class _Joining:
    """Drafts what a request adds to its workflow, its effect and its resource."""

    keepers: tuple[Stream[Workflow], ...] = ()  # other workflows that were read for it
    in_branch = False

    def __init__(
        self,
        run: Run,
        slot: str,
        item: Staged,
        admit: Callable[[Draft], Workflow],
        park: bool,
        after: int | None,
        send_by: float | None,
    ) -> None:
        self.stream = run.key(item.name)
        name = item.request.resource
        self.resource = run.effects.resources.stream(name) if name else None
        self._run, self._slot, self._item, self._admit = run, slot, item, admit
        self._park, self._after = park, after
        self._send_by = send_by

    def __call__(self, draft: Draft, join: Callable[[], Record]) -> str:
        run, stream, resource, park = self._run, self.stream, self.resource, self._park
        workflow, (_, request, part) = self._admit(draft), self._item
        if ask := workflow.asks.get(self._slot):
            effect = draft.state(stream)[ask.effect_id]
            sharing.require_same(effect, request)
            if park or effect.members.get(run.id, True) is not None:
                return ask.effect_id
            id = ask.effect_id
            draft.add(stream, self._limited(on_effect.JOINED(id, {"by": run.id})))
            draft.add(run.stream, on_workflow.RELEASED(id, {}))
        else:
            if resource and workflow.phase == "open":
                run.require_no_rival(workflow, request, part)
            record = sharing.parked(join(), workflow.checked) if park else join()
            record = self._limited(record)
            id, body = record.effect_id, _asked(workflow, self._slot, self._item, self._after)
            if self.in_branch:
                body["in_branch"] = True
            if record.kind == "joined" and workflow.phase == "open":
                self._rest_on_keeper(draft, draft.state(stream)[id])
            draft.add(stream, record)
            if park and workflow.checked:
                sharing.require_as_asked(draft.state(stream)[id], request)
            draft.add(run.stream, on_workflow.ASKED(id, body))
        if resource and not park and workflow.party in draft.state(resource).holders:
            draft.add(resource, Record("wrote", id, {"by": workflow.party}))
        return id

    def _limited(self, joining: Record) -> Record:
        if self._send_by is None:
            return joining
        return joining._replace(body=joining.body | {"send_by": self._send_by})

    def _rest_on_keeper(self, draft: Draft, effect: Effect) -> None:
        run = self._run
        if keeper := sharing.keeper(effect):
            if (theirs := run.other(keeper)) not in (run.stream, *self.keepers):
                raise _Unread(keeper)
            ours = draft.state(run.stream)
            for record in sharing.premises(effect, theirs.state, ours, self._item.part):
                draft.add(run.stream, record)


def _asked(workflow: Workflow, slot: str, item: Staged, after: int | None) -> on_workflow.Asked:
    body: on_workflow.Asked = {"slot": slot, "keyless": item.request.key is None}
    if item.request.contract.undo:
        body["undoable"] = True
    if item.part:
        body["part"] = item.part
    if after is not None and after < len(workflow.asks):
        body["after"] = after
    return body
