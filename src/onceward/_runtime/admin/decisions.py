"""What a person decides. Each decision is sealed with their name, and the first one stands."""

from collections.abc import Callable

from ..._core.dedup import servers
from ..._core.effect import approval, evidence, sharing
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.errors import Conflict, Invalid
from ..._core.records import on_effect, on_workflow
from ..._core.records.identity import shorten
from ..._core.records.types import Json, Now, Record
from ..._core.safety import holds
from ..._core.safety.authorship import require_name, require_text
from ..._core.workflow.state import Workflow
from ..effect.dispatch import Dispatcher
from ..store import Store
from ..stream import Draft, Stream
from ..workflow.undo import abort_from_outside
from .seen import Seen, decide_on
from .status_queries import StatusQueries


class Decisions:
    """Where `app` is None, an effect of any app is meant. `seen` is what the person was shown."""

    def __init__(self, store: Store, dispatcher: Dispatcher, desk: StatusQueries) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._desk = desk

    async def approve(
        self,
        app: str | None,
        text: str,
        by: str,
        changes: dict[str, Json],
        expires_in: float | None,
        seen: Seen | None = None,
        notify: bool = True,
    ) -> None:
        """A decision that a conversation brings with its own resume needs no notice."""

        def word(effect: Effect, now: Now) -> Record:
            return approval.approved(effect, by, changes, expires_in, now)

        await self._record(app, text, by, word, seen, "approved" * notify)

    async def deny(
        self,
        app: str | None,
        text: str,
        by: str,
        reason: str,
        seen: Seen | None = None,
        notify: bool = True,
    ) -> None:
        require_text("The reason", reason)

        def word(effect: Effect, now: Now) -> Record:
            return approval.denied(effect, by, reason, now)

        await self._record(app, text, by, word, seen, "denied" * notify)

    async def react(self, app: str | None, text: str, by: str, note: str) -> None:
        """Records that the outsider `by` has acted on an effect."""
        require_text("The note", note)
        await self._record(app, text, by, lambda effect, _: sharing.reacted(effect, by, note), None)

    async def look_again(
        self, app: str | None, text: str, by: str, seen: Seen | None = None
    ) -> None:
        await self._record(app, text, by, lambda e, now: evidence.prompted(e, by, now), seen)

    async def accept(
        self, app: str | None, text: str, by: str, note: str, seen: Seen | None = None
    ) -> None:
        """Records that residue may stay."""
        require_text("The note", note)
        await self._record(app, text, by, lambda e, _: evidence.accepted(e, by, note), seen)

    async def compare_servers(self, app: str, one: str, other: str, same: bool, by: str) -> None:
        """Records whether two of the gateway's servers are one."""
        require_name(by)
        stream: Stream[servers.Servers] = self._store.named(servers.stream_of(app))

        def decide(draft: Draft) -> None:
            draft.add(stream, draft.state(stream).compared(one, other, same, by))

        await self._store.change([stream], decide, fenced=False)

    async def _record(
        self,
        app: str | None,
        text: str,
        by: str,
        word: Callable[[Effect, Now], Record],
        seen: Seen | None,
        verdict: str = "",
    ) -> None:
        key, id = await self._effect(app, text, by)

        def decide(draft: Draft) -> None:
            draft.add(key, word(draft.state(key)[id], draft.now))

        await self._decide(key, id, verdict, by, seen, decide)

    async def _decide(
        self,
        key: Stream[Key],
        id: str,
        verdict: str,
        by: str,
        seen: Seen | None,
        decide: Callable[[Draft], None],
        *others: Stream[Workflow],
    ) -> None:
        """Writes a decision together with a notice for each conversation that wants one."""

        def with_notices(draft: Draft) -> None:
            decide(draft)
            for conversation, asked, notify in draft.state(key).conversations if verdict else ():
                if notify and asked == id:
                    self._store.notify(draft, key, conversation, id, verdict, by)

        await decide_on(seen, self._store, [key, *others], with_notices)

    async def _effect(
        self, app: str | None, text: str, by: str, what: str = "effect"
    ) -> tuple[Stream[Key], str]:
        require_name(by)
        key, id = await self._desk.effect(app, text, what)
        await self._dispatcher.record_losses(key)
        return key, id

    async def resolve(
        self,
        app: str | None,
        text: str,
        happened: bool,
        result: list[Json],
        by: str,
        seen: Seen | None = None,
        source: str = "",
    ) -> None:
        """Records a person's decision. `result` holds the effect's result if they gave one.

        `source` names the export that they went by.
        """
        if not isinstance(happened, bool):
            raise Invalid(f"happened must be True or False, not {shorten(repr(happened))}.")
        if result and not happened:
            raise Invalid("An effect that did not happen has no result.")
        key, id = await self._effect(app, text, by)
        held_on = await self._desk.held_on(key, id) if key.state[id].resolved else []
        if result and key.state[id].vouched == "given":
            askers = await self._desk.askers(key, id)
            held_on += [s for s in askers if _has_bug(s.state) and s not in held_on]

        def decide(draft: Draft) -> None:
            draft_resolution(draft, key, id, held_on, happened, result, by, source)

        verdict = "happened" if happened else "not_happened"
        await self._decide(key, id, verdict, by, seen, decide, *held_on)

    async def go_on(
        self, app: str | None, id: str, by: str, seen: Seen | None = None, only: str | None = None
    ) -> None:
        """Lets a workflow or an effect that a mishap holds go on, or `only` one of that kind."""
        require_name(by)
        stream = None if app is None else await self._desk.workflow(app, id)
        if stream is None:
            _, id = await self._effect(app, id, by, "workflow or effect")
            if only not in (None, "crashed"):
                raise Conflict(f"The effect {id} is not held as {only}. Nothing was recorded.")
            return await self._record(app, id, by, lambda e, _: evidence.continued(e, by), seen)

        def decide(draft: Draft) -> None:
            draft.add(stream, continued(draft.state(stream), by, only))

        await decide_on(seen, self._store, [stream], decide)

    async def abort(self, app: str | None, id: str, by: str, seen: Seen | None = None) -> None:
        """Gives a workflow up. For a call outside any, it stops the effect from being sent."""
        require_name(by)
        stream = None if app is None else await self._desk.workflow(app, id)
        if stream is None:
            key, id = await self._effect(app, id, by, "workflow or effect")
            return await self._decide(
                key, id, "aborted", by, seen, lambda d: give_up(d, key, id, by)
            )
        for key in seen.streams if seen else ():
            if isinstance(key.state, Key):
                await self._dispatcher.record_losses(key)

        def cause(workflow: Workflow) -> Json:
            require_abortable(workflow)
            return {"type": "Error", "message": f"{by} aborted it", "effect_id": None}

        await abort_from_outside(self._store, stream, by, cause, seen)


def draft_resolution(
    draft: Draft,
    key: Stream[Key],
    id: str,
    held_on: list[Stream[Workflow]],
    happened: bool,
    result: list[Json],
    by: str,
    source: str = "",
) -> None:
    effect = draft.state(key)[id]
    own_holds = filter(None, (draft.state(stream).own_hold for stream in held_on))
    asked = any(
        (own_hold.kind, own_hold.effect_id) == ("result_lost", id) for own_hold in own_holds
    )
    # Where no type could check a person's result, a wrong one shows as a bug of its workflow.
    if effect.vouched == "given":
        asked = asked or any(_has_bug(draft.state(stream)) for stream in held_on)
    cleared = [w for w in held_on if _clear(draft, w, effect, happened, result, by)]
    if not cleared or ((asked or effect.unstorable) and result) or effect.state == "uncertain":
        word = evidence.decided(effect, happened, result, by, draft.now, asked)
        draft.add(key, word._replace(body=word.body | {"source": source}) if source else word)
        if not draft.state(key).undone_by(effect):
            draft.add(key, sharing.undo_if_abandoned(draft.state(key)[id]))


def _has_bug(workflow: Workflow) -> bool:
    return workflow.mishap is not None and workflow.mishap.kind == "bug"


def continued(workflow: Workflow, by: str, only: str | None = None) -> Record:
    if not (workflow.mishap or workflow.stall):
        message = f"No mishap holds the workflow {workflow.id}. Nothing was recorded."
        raise Conflict(message, workflow_id=workflow.id)
    if only not in (None, kind := workflow.mishap.kind if workflow.mishap else "stalled"):
        message = f"The workflow {workflow.id} is held as {kind}, not {only}. Nothing was recorded."
        raise Conflict(message, workflow_id=workflow.id)
    slots, renamed = (m.slots, m.renamed) if (m := workflow.mishap) else ((), {})
    return on_workflow.CONTINUED("", {"slots": list(slots), "renamed": dict(renamed), "by": by})


def require_abortable(workflow: Workflow) -> None:
    id = workflow.id
    if workflow.phase == "new":
        message = f"The workflow {id} has not begun, so there is nothing to abort."
        raise Conflict(f"{message} It has only been sent signals.", workflow_id=id)
    if workflow.phase not in ("open", "committing"):
        raise Conflict(f"The workflow {id} is already {workflow.phase}.", workflow_id=id)
    if workflow.parent:
        message = f"The workflow {id} is a part of {workflow.parent}. Abort that one."
        raise Conflict(message, workflow_id=id)


def give_up(draft: Draft, key: Stream[Key], id: str, by: str) -> None:
    """Withdraws the calls outside any workflow that wait for the effect."""
    effect = draft.state(key)[id]
    wanting = (member for member, wants in effect.members.items() if wants is not False)
    callers = [member for member in wanting if member.startswith(BARE)]
    if effect.resolved or not callers:
        raise Conflict(
            f"No call outside a workflow waits for {sharing.describe(effect)}, which is "
            f"{effect.state}. To abort a workflow, give the workflow's id.",
            effect_id=id,
        )
    for caller in callers:
        draft.add(key, on_effect.WITHDRAWN(id, {"by": caller, "decided_by": by}))


def _clear(
    draft: Draft,
    stream: Stream[Workflow],
    effect: Effect,
    happened: bool,
    result: list[Json],
    by: str,
) -> bool:
    """Applies a decision to a workflow's own hold on the effect, if it still has one."""
    workflow = draft.state(stream)
    own_hold = workflow.own_hold
    if not own_hold or own_hold.effect_id != effect.id:
        return False
    if own_hold.kind == "refused":
        then = "excuse" if happened else "ask_again"
    elif own_hold.kind == "uncertain":
        then = "run_again"
    elif own_hold.kind == "expired":
        then = "excuse" if happened else "waive"
    elif own_hold.kind == "unfinished" and not happened:
        then = "discard"
    elif own_hold.kind == "residue" and happened:
        then = "waive"
    elif happened and (own_hold.kind == "unasked" or (own_hold.kind == "result_lost" and result)):
        then = "excuse" if own_hold.kind == "unasked" else "run_again"
    else:
        hold = holds.of_own_hold(workflow, own_hold, effect)
        raise Conflict(f"{hold.reason} {hold.action}", effect_id=effect.id)
    draft.add(
        stream, on_workflow.CLEARED(effect.id, {"slot": own_hold.slot, "then": then, "by": by})
    )
    return True
