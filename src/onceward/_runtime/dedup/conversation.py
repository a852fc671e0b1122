"""Binds a conversation's calls to effects, in the ledger. All of it runs on the runtime's loop."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from ..._core.dedup import conversation_position, decided, dedup
from ..._core.dedup.agent_repeats import PAUSED, STOPS, Past, WriteRequest
from ..._core.dedup.call_bindings import CONVERSATION, CallBinding, CallBindings
from ..._core.dedup.conversation_position import Place
from ..._core.dedup.dedup import Stopped, Verdict
from ..._core.effect import sharing, steps
from ..._core.effect.approval import OWNERLESS
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Aborted, Conflict, Held, Misconfigured, Unavailable
from ..._core.records.defaults import Defaults
from ..._core.records.identity import LONGEST_ID, Request, canonical, digest, shorten
from ..._core.records.types import Json
from ..._core.workflow.opening import Opening
from ..._core.workflow.outcome import Answer, Ending
from ..effect.local_objects import local
from ..ports import Call, Caller, ExtraWrite
from ..stream import Draft, Stream
from ..worker import Worker
from ..workflow import asking
from ..workflow.run import Run
from . import named_effects
from .named_effects import Overtaken

_ASKED = "its framework asked for one"  # the reason of such an approval


class Decision(NamedTuple):
    """What a person has said of a call in the framework."""

    by: str
    approved: bool = True
    changes: Json = None
    reason: str = ""
    effect_id: str | None = None  # the only effect that it is for
    unasked: bool = False  # the framework asked by itself, before there was any effect
    question: str | None = None  # the effect whose approval its state had paused for, if known
    standing: bool = False  # it was given at an earlier call, for all calls of the tool


class ModelCall(Call):
    is_repeat = False  # its business key had an effect already
    is_lent = False  # its way to call the tool is good only while its run is at this call


class Conversation:
    """With a `block`, each of its calls is one turn of that workflow."""

    def __init__(self, worker: Worker, id: str, block: Opening | None) -> None:
        self.worker = worker
        self._store = worker.store
        self._effects = worker.effects
        self._block = block
        self._id = shorten(id, LONGEST_ID)
        name = CONVERSATION + digest(worker.app, canonical(id))
        self._stream: Stream[CallBindings] = self._store.named(name)
        self._keys: dict[str, Stream[Key]] = {}

    async def ask(
        self, call: ModelCall, wish: WriteRequest, decision: Decision | None, run: Run | None
    ) -> Answer:
        """`run` is the workflow that the agent itself runs in."""
        wish = await self._with_twin(call, wish)
        try:
            return await self._ask(call, wish, decision, run)
        except Held as held:
            is_own_approval = held.kind == "approval" and held.effect_id == call.effect_id
            if not (is_own_approval or held.kind == "bad_seal"):
                await self._note(wish.mention(call.effect_id or "", "held"))
            await self._pause_at(held.effect_id or "")
            raise
        finally:
            if call.is_lent:
                self._take_back(call)

    async def _ask(
        self, call: ModelCall, wish: WriteRequest, decision: Decision | None, run: Run | None
    ) -> Answer:
        inquired = False
        while True:
            verdict = await self._verdict(wish)
            await self._come_back_to(verdict.effect_id)
            if verdict.action == "doubt" and not inquired:
                inquired, id = True, verdict.effect_id
                await self.worker.dispatcher.inquire(self._keys[id], id)
                continue
            if verdict.action == "join":
                call.request = dedup.with_tokens_of(self._effect(verdict.effect_id), call.request)
            if decision and (subject := await self._decided_on(wish, verdict)):
                await self._decide(subject, decision, wish.place, call)
                if verdict.action != "join" and self._effect(subject).state != "refused":
                    sharing.require_same(self._effect(subject), call.request)
                verdict = Verdict("join", subject)
            action, id = verdict
            if action == "hold":
                await self._effects.outcome(self._keys[id], id, None)
                continue
            if action in STOPS:
                others = await self._warnings(wish) if action == "warn" else []
                await self._note(wish.mention(id, STOPS[action]))
                raise Stopped(action, self._effect(id), others)
            if action == "join" and self._is_ours(self._effect(id), run):
                return await self._attend(call, wish, id)
            consent = decision and decision.unasked and not call.request.approval
            try:
                with contextlib.suppress(Overtaken):
                    return await self._enter(call, wish, verdict, run, bool(consent))
            except Conflict as conflict:
                if not await self._take_tokens(call, conflict):
                    raise
            except Held as held:
                if held.kind != "approval" or held.effect_id != call.effect_id:
                    raise
                if consent:
                    call.request = call.request._replace(approval=_ASKED)
                elif not await self._carry_approval(call, wish):
                    raise

    async def _take_tokens(self, call: Call, conflict: Conflict) -> bool:
        """Whether the call differs from its key's effect in tokens, which it now has from that."""
        if not conflict.effect_id or call.effect_id:
            return False
        await self._load([conflict.effect_id])
        asked = call.request
        call.request = dedup.with_tokens_of(self._effect(conflict.effect_id), asked)
        return canonical(call.request.args) != canonical(asked.args)

    async def _carry_approval(self, call: Call, wish: WriteRequest) -> bool:
        """A tool's own pause ends its effect. The call that goes on after it is still approved."""
        new, now = self._effect(call.effect_id or ""), self._store.lease.now()
        for m in self._stream.state.mentions:
            if not (
                m.how == "asked"
                and wish.matches(m)
                and conversation_position.is_same_call(m, wish.place)
            ):
                continue
            await self._load([m.effect_id])
            old = self._effect(m.effect_id)
            given = old.approval if old.refusal == PAUSED and old.tenant == new.tenant else None
            if given and given.by and now.latest < given.until and _is_undecided(new):
                changes = old.args if given.replaced is not None else {}
                decision = Decision(given.by, changes=changes, effect_id=new.id)
                await self._decide(new.id, decision, wish.place, call)
                return True
        return False

    async def would_wait(self, call: ModelCall, wish: WriteRequest, run: Run | None) -> bool:
        """Sends nothing. A call that needs approval is recorded, so that a person can decide."""
        wish = await self._with_twin(call, wish)
        verdict = await self._verdict(wish)
        if verdict.action == "go" and call.request.approval:
            # A key's effect may exist already, and need nobody's approval any more.
            key = self._store.key(self._effects.name(call.request))
            await self._store.refresh([key])
            latest = key.state.latest
            if not latest or sharing.is_free(key.state) or _is_undecided(latest):
                if latest and not sharing.is_free(key.state):
                    call.request = dedup.with_tokens_of(latest, call.request)
                with contextlib.suppress(Overtaken, Held):
                    await self._enter(call, wish, verdict, run, False)
                verdict = await self._verdict(wish)
        action, id = verdict
        if action not in ("join", "hold"):
            return False
        if action == "join":
            await self._note(wish.mention(id, "asked"))
        effect, now = self._effect(id), self._store.lease.now()
        waits = steps.next_step(self._keys[id].state, effect, now) is steps.HOLD
        if waits and not (action == "join" and steps.awaits_approval(effect, now)):
            await self._note(wish.mention(id, "held"))
        if waits:
            await self._pause_at(id)
        return waits

    async def _pause_at(self, id: str) -> None:
        """Has a notice sent when the effect's hold ends, if the app wants one."""
        key = self._keys.get(id)
        if not key or key.fault or (self._id, id, True) not in key.state.conversations:
            return
        if not key.state[id].resolved:
            await self._store.change(
                [key], lambda d: d.add(key, decided.pause(d.state(key), self._id, id))
            )

    async def _come_back_to(self, id: str) -> None:
        """A run that is at the effect needs no notice of what becomes of it."""
        if (key := self._keys.get(id)) and (self._id, id) in key.state.paused:
            await self._store.change(
                [key], lambda d: d.add(key, decided.end_pause(d.state(key), self._id, id))
            )

    async def hear(
        self, wish: WriteRequest, id: str, deliberate: bool = False
    ) -> tuple[Effect, bool]:
        """The effect, and whether it was first asked for somewhere else."""
        if id not in self._keys:
            await self._load([id])
        error = "deliberate" if deliberate else "unexplained"
        error = error if wish.nature.hides_acts else "harmless"
        await self._note(wish.mention(id, "heard", error * (self._effect(id).state == "uncertain")))
        first = next(m for m in self._stream.state.mentions if m.effect_id == id)
        elsewhere = first.how != "asked" or not conversation_position.is_at(first, wish.place)
        return self._effect(id), elsewhere or first.token not in ("", wish.token)

    async def allow_repeat(self, place: Place, id: str) -> str | None:
        """Records that the model means to repeat an effect. Gives its tool, if it may."""
        await self._store.refresh([self._stream])
        for m in reversed(conversation_position.visible(self._stream.state.mentions, place)):
            if m.effect_id == id and m.how in ("declined", "doubted"):
                wish = WriteRequest(place, m.tool, m.fingerprint, tenant=m.tenant)
                await self._note(wish.mention(id, "again"))
                return m.tool
        return None

    async def reject(self, place: Place, decision: Decision) -> Effect | None:
        """The effect of a call that a person has turned down in the framework, if it has one."""
        await self._store.refresh([self._stream])
        mentions = conversation_position.visible(self._stream.state.mentions, place)
        here = [m for m in mentions if conversation_position.is_same_call(m, place)]
        if not (asked := [m for m in here if m.how == "asked"]):
            return None
        await self._load([id := asked[-1].effect_id])
        await self._decide(id, decision, place, None)
        if (effect := self._effect(id)).resolved:
            error = "unexplained" if effect.state == "uncertain" else ""
            await self._note(asked[-1]._replace(how="heard", error=error))
        return effect

    async def left_behind(self, place: Place) -> list[Effect]:
        """The effects of earlier requests that wait for nothing but a run at their call."""
        await self._store.refresh([self._stream])
        mentions = conversation_position.visible(self._stream.state.mentions, place)
        heard = {m.effect_id for m in mentions if m.how == "heard"}
        last = {m.effect_id: m for m in mentions if m.how == "asked" and m.effect_id not in heard}
        ids = [id for id, m in last.items() if not conversation_position.is_of_request(m, place)]
        await self._load(ids)
        now = self._store.lease.now()
        return [
            effect
            for effect in map(self._effect, ids)
            if effect.contract.needs_run and effect.state == "ready"
            if not steps.awaits_approval(effect, now)
        ]

    async def end_run(self, run: Run | None, place: Place) -> None:
        """Raises `Held` while any of its effects is unknown."""
        await self._store.refresh([self._stream])
        if not (mentions := conversation_position.visible(self._stream.state.mentions, place)):
            return
        heard = {m.effect_id for m in mentions if m.how == "heard"}
        asked = [m for m in mentions if m.how == "asked"]
        last = mentions[-1]
        recent = {m.effect_id for m in asked if m.turn == last.turn}
        ids = [id for id in dict.fromkeys(m.effect_id for m in asked) if id not in heard]
        await self._load({*ids, *recent})
        for id in dict.fromkeys((*ids, *recent)):
            try:
                if _is_unknown(self._effect(id)):
                    await self._come_back_to(id)
                    await self._effects.outcome(self._keys[id], id, None)
            except Held:
                if _is_unknown(self._effect(id)):
                    await self._pause_at(id)
                    raise
        if (run or self._block) and any(self._effect(id).state == "refused" for id in recent):
            with contextlib.suppress(Aborted):
                async with self._turn(run, last.owner):
                    pass
        await self._note(last._replace(how="ended", error=""))

    def _effect(self, id: str) -> Effect:
        return self._keys[id].state[id]

    async def _load(self, ids: Iterable[str]) -> None:
        keys = {id: self._store.key(id) for id in ids}
        self._keys |= keys
        await self._store.refresh(keys.values())
        await named_effects.require_all(self._store, keys)

    async def _with_twin(self, call: ModelCall, wish: WriteRequest) -> WriteRequest:
        if not wish.token:
            return wish
        key = self._store.key(self._effects.name(call.request._replace(key=wish.token_key)))
        await self._store.refresh([key])
        return wish._replace(twin=key.state.latest.id) if key.state.latest else wish

    async def _verdict(self, wish: WriteRequest) -> Verdict:
        while True:
            await self._store.refresh([self._stream])
            await self._load(Past(self._stream.state.mentions, wish).concerned())
            if verdict := self._admit(wish):
                return verdict

    async def _warnings(self, wish: WriteRequest) -> list[Effect]:
        past = Past(self._stream.state.mentions, wish)
        await self._load(ids := past.concerned())
        return past.warnings({id: self._effect(id) for id in ids})

    def _admit(self, wish: WriteRequest) -> Verdict | None:
        """None if an effect is yet to be read."""
        past = Past(self._stream.state.mentions, wish)
        effects = named_effects.known(self._store, self._keys, past.concerned())
        return None if effects is None else past.verdict(effects)

    async def _note(self, mention: CallBinding) -> None:
        if mention not in self._stream.state.mentions:
            await self._store.change([self._stream], lambda d: self._draft(d, mention))

    def _draft(self, draft: Draft, mention: CallBinding) -> None:
        if mention not in draft.state(self._stream).mentions:
            draft.add(self._stream, mention.record())

    async def _decided_on(self, wish: WriteRequest, verdict: Verdict) -> str | None:
        """The effect that a decision is about. Its reviewer may have changed the arguments."""
        if verdict.action == "join":
            return verdict.effect_id
        for m in reversed(
            conversation_position.visible(self._stream.state.mentions, wish.place, wish.tenant)
        ):
            here = m.how == "asked" and conversation_position.is_same_call(m, wish.place)
            if here and m.tool == wish.tool and not wish.matches(m):
                await self._load([m.effect_id])
                return m.effect_id if self._effect(m.effect_id).approval else None
        return None

    async def _decide(self, id: str, decision: Decision, place: Place, call: Call | None) -> None:
        """The first decision stands, so a later one changes nothing."""
        effect, decisions, app = self._effect(id), self.worker.decisions, self.worker.app
        if not self._answers(decision, effect, place):
            return
        await self._come_back_to(id)
        with contextlib.suppress(Conflict):
            if decision.approved and call:
                changes = (decision.changes or {}) if decision.effect_id else _given(call.request)
                await decisions.approve(app, id, decision.by, changes, None, notify=False)
            else:
                await decisions.deny(app, id, decision.by, decision.reason, notify=False)

    def _answers(self, decision: Decision, effect: Effect, place: Place) -> bool:
        """Whether it was given to the question of this effect's approval, and to no other."""
        if decision.effect_id:
            return decision.effect_id == effect.id
        # A decision that names no effect may be an old one, and renews none that has expired.
        if not _is_undecided(effect):
            return False
        if decision.unasked and effect.approval and effect.approval.reason == _ASKED:
            return True
        if decision.question is not None:
            return decision.question == effect.id
        if decision.approved and effect.approval and OWNERLESS in effect.approval.reason:
            return False  # its approver was shown the call, and not this question
        held = [m for m in self._stream.state.mentions if m.how == "held"]
        if decision.standing:
            tool = effect.contract.tool
            return not any(
                m.tool == tool and conversation_position.is_in_turn(m, place) for m in held
            )
        return not any(conversation_position.is_same_call(m, place) for m in held)

    def _is_ours(self, effect: Effect, run: Run | None) -> bool:
        """Whether its outcome can be had without asking for it anew."""
        if effect.state in ("refused", "dropped", "uncertain"):
            return True
        return run is None and (self._block is None or self._block.id in effect.members)

    async def _attend(self, call: ModelCall, wish: WriteRequest, id: str) -> Answer:
        await self._note(wish.mention(id, "asked"))
        stream, effect = self._keys[id], self._effect(id)
        call.effect_id, call.patience = id, max(call.patience, effect.contract.wait)
        effect = await self._effects.attend(stream, effect, call.live, None, None)
        answer = self._effects.answer(stream, effect)
        sharing.require_as_asked(effect, call.request)
        return answer

    async def _enter(
        self, call: ModelCall, wish: WriteRequest, verdict: Verdict, run: Run | None, consent: bool
    ) -> Answer:
        def enter(draft: Draft, key: Stream[Key], effect: Effect, is_new: bool) -> None:
            if call.gone:
                raise Unavailable("Its caller has left, so nothing was sent.")
            if self._admit(wish) != verdict or (is_new and verdict.action == "join"):
                call.drafted = False
                raise Overtaken()
            self._keys[effect.id], call.is_repeat = key, not is_new
            self._draft(draft, wish.mention(effect.id, "asked"))

        if verdict.action == "go":
            self._require_tenant(wish)
        request = call.request
        if not wish.keyed or verdict.action == "join":
            call.request = self._keyed(request, wish, verdict)
        if consent:
            call.request = call.request._replace(approval=_ASKED)
        call.extra = ExtraWrite(self._stream, enter)
        try:
            async with self._turn(run, wish.place.owner) as inside:
                return await (asking.ask(inside, call) if inside else self._effects.call(call))
        finally:
            call.request, call.extra = request, None

    def _require_tenant(self, wish: WriteRequest) -> None:
        """A resume that has lost its tenant would share its keys with all others that have."""
        request, mentions = wish.place.stamp.request, self._stream.state.mentions
        if wish.tenant or wish.place.owner or not request:
            return
        if any(m.owner and m.request == request for m in mentions):
            raise Misconfigured(
                f"{wish.tool} was not sent: its run began under a tenant, and has none now. "
                "Resume it inside `with ow.tenant(name):`."
            )

    def _keyed(self, request: Request, wish: WriteRequest, verdict: Verdict) -> Request:
        if verdict.action == "join":
            first = self._effect(verdict.effect_id).key
            is_own = first in (request.key, *request.former_keys)
            return request if is_own else request._replace(key=first, former_keys=())
        on_purpose = bool(verdict.effect_id)
        key = Past(self._stream.state.mentions, wish).key(on_purpose)
        args = dedup.with_new_tokens(request.args, key) if on_purpose else request.args
        return request._replace(key=key, args=args)

    @contextlib.asynccontextmanager
    async def _turn(self, run: Run | None, owner: str) -> AsyncIterator[Run | None]:
        workflows, own = self.worker.workflows, None
        if run is None and self._block:
            run = own = await workflows.enter(Caller(), self._block._replace(tenant=owner or None))
        try:
            if run and run.is_block:
                self._excuse_refusals(run)
            yield run
        finally:
            if own:
                await workflows.leave(Caller(), own, Ending("suspended"))

    def _excuse_refusals(self, run: Run) -> None:
        """A refusal that came during a pause has reached the model, as if it had been caught."""
        heard = {m.effect_id for m in self._stream.state.mentions if m.how == "heard"}
        for slot, ask in run.workflow.asks.items():
            if ask.effect_id in heard and run.effect(ask.effect_id).state == "refused":
                run.root.slots.used.add(slot)
                effect = run.effect(ask.effect_id)
                request = Request(effect.contract, effect.key, effect.args)
                run.caught.setdefault(slot, Call(request, None))

    def _take_back(self, call: Call) -> None:
        id = call.effect_id or ""
        if id and (ours := local(self._store.key(id), id)) and ours.live is call.live:
            ours.live = None


def _is_undecided(effect: Effect) -> bool:
    return bool(effect.approval and effect.approval.by is None and not effect.resolved)


def _is_unknown(effect: Effect) -> bool:
    return effect.state in ("sending", "unknown", "disputed")


def _given(request: Request) -> dict[str, Json]:
    """Its arguments, less the defaults, which a deploy may have added since."""
    unpassed = Defaults(request.defaulted).unpassed
    return {name: value for name, value in request.args.items() if name not in unpassed}
