"""Binds a conversation's calls to effects, in the ledger. All of it runs on the runtime's loop."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from ..._core import sharing, steps
from ..._core.dedup import Stopped, Verdict
from ..._core.effect import Effect
from ..._core.errors import Aborted, Conflict, Error, Held, Unavailable
from ..._core.identity import Request, canonical, digest
from ..._core.key import Key
from ..._core.mentions import CONVERSATION, Mention, Mentions
from ..._core.records import Json
from ..._runtime import asking
from ..._runtime.dispatch import local
from ..._runtime.opening import Opening
from ..._runtime.ports import Answer, Call, Caller, Ending, Rider
from ..._runtime.run import Run
from ..._runtime.store import Draft, Stream
from ..._runtime.worker import Worker
from . import places
from .places import Place, Wish


class Decision(NamedTuple):
    """What a person has said of a call in the framework."""

    by: str
    approved: bool = True
    changes: Json = None
    reason: str = ""
    effect_id: str | None = None  # the only effect that it is for
    unasked: bool = False  # the framework asked by itself, before there was any effect


class ModelCall(Call):
    is_repeat = False  # its business key had an effect already


class _Overtaken(Error):
    """The conversation has moved on."""


class Conversation:
    """With a `block`, each of its calls is one turn of that workflow."""

    def __init__(self, worker: Worker, id: str, block: Opening | None) -> None:
        self.worker = worker
        self._store = worker.store
        self._effects = worker.effects
        self._block = block
        name = CONVERSATION + digest(worker.app, canonical(id))
        self._stream: Stream[Mentions] = self._store.named(name)
        self._keys: dict[str, Stream[Key]] = {}

    async def ask(
        self, call: ModelCall, wish: Wish, decision: Decision | None, run: Run | None
    ) -> Answer:
        """`run` is the workflow that the agent itself runs in."""
        while True:
            verdict = await self._verdict(wish)
            if decision and (id := self._decided_on(wish, verdict)):
                await self._decide(id, decision, call)
                if verdict.action != "join" and self._effect(id).state != "refused":
                    sharing.require_same(self._effect(id), call.request)
                verdict = Verdict("join", id)
            action, id = verdict
            if action == "hold":
                await self._effects.outcome(self._keys[id], id, None)
                continue
            if action == "tell":
                await self._note(wish.mention(id, "told"))
                raise Stopped(action, self._effect(id))
            if action == "join" and self._is_ours(self._effect(id), run):
                return await self._attend(call, wish, id)
            consent = decision and decision.unasked and not call.request.approval
            try:
                with contextlib.suppress(_Overtaken):
                    return await self._enter(call, wish, verdict, run, bool(consent))
            except Held as held:
                if not (consent and held.kind == "approval" and held.effect_id == call.effect_id):
                    raise
                call.request = call.request._replace(approval="its framework asked for one")

    async def would_wait(self, call: ModelCall, wish: Wish, run: Run | None) -> bool:
        """Sends nothing. A call that needs approval is recorded, so that a person can decide."""
        action, id = await self._verdict(wish)
        if action == "go" and call.request.approval:
            # A key's effect may exist already, and need nobody's approval any more.
            key = self._store.key(self._effects.name(call.request))
            await self._store.refresh([key])
            latest = key.state.latest
            if not latest or sharing.is_free(key.state) or places.is_undecided(latest):
                with contextlib.suppress(_Overtaken, Held):
                    await self._enter(call, wish, Verdict("go"), run, False)
                action, id = await self._verdict(wish)
        if action not in ("join", "hold"):
            return False
        if action == "join":
            await self._note(wish.mention(id, "asked"))
        step = steps.next_step(self._keys[id].state, self._effect(id), self._store.lease.now())
        return step is steps.HOLD

    async def hear(self, wish: Wish, id: str) -> tuple[Effect, bool]:
        """The effect, and whether it was first asked for somewhere else."""
        await self._note(wish.mention(id, "heard"))
        if id not in self._keys:
            await self._load([id])
        first = next(m for m in self._stream.state.mentions if m.effect_id == id)
        return self._effect(id), first.how != "asked" or not places.is_at(first, wish.place)

    async def reject(self, place: Place, decision: Decision) -> Effect | None:
        """The effect of a call that a person has turned down in the framework, if it has one."""
        await self._store.refresh([self._stream])
        mentions = self._stream.state.mentions
        here = [m for m in mentions if places.is_same_call(m, place)]
        if not (asked := [m for m in here if m.how == "asked"]):
            return None
        await self._load([id := asked[-1].effect_id])
        await self._decide(id, decision, None)
        if self._effect(id).resolved:
            await self._note(asked[-1]._replace(how="heard"))
        return self._effect(id)

    async def require_known(self, run: Run | None) -> None:
        """Raises `Held` while any of its effects is unknown."""
        await self._store.refresh([self._stream])
        mentions = self._stream.state.mentions
        heard = {m.effect_id for m in mentions if m.how == "heard"}
        recent = {m.effect_id for m in mentions if m.turn == mentions[-1].turn}
        ids = [id for id in dict.fromkeys(m.effect_id for m in mentions) if id not in heard]
        await self._load({*ids, *recent})
        for id in dict.fromkeys((*ids, *recent)):
            try:
                if places.is_unknown(self._effect(id)):
                    await self._effects.outcome(self._keys[id], id, None)
            except Held:
                if places.is_unknown(self._effect(id)):
                    raise
        if (run or self._block) and any(self._effect(id).state == "refused" for id in recent):
            with contextlib.suppress(Aborted):
                async with self._turn(run):
                    pass

    def _effect(self, id: str) -> Effect:
        return self._keys[id].state[id]

    async def _load(self, ids: Iterable[str]) -> None:
        keys = {id: self._store.key(id) for id in ids}
        self._keys |= keys
        await self._store.refresh(keys.values())
        for id, key in keys.items():
            if key.state.find(id) is None:
                raise await self._store.distrust(key, f"{key.name} lacks the effect {id}")

    async def _verdict(self, wish: Wish) -> Verdict:
        while True:
            await self._store.refresh([self._stream])
            await self._load(places.concerned(self._stream.state.mentions, wish))
            if verdict := self._admit(wish):
                return verdict

    def _admit(self, wish: Wish) -> Verdict | None:
        """None if an effect is yet to be read."""
        mentions, effects = self._stream.state.mentions, {}
        for id in places.concerned(mentions, wish):
            if (effect := self._keys.setdefault(id, self._store.key(id)).state.find(id)) is None:
                return None
            effects[id] = effect
        return places.admit(mentions, effects, wish)

    async def _note(self, mention: Mention) -> None:
        if mention not in self._stream.state.mentions:
            await self._store.change([self._stream], lambda d: self._draft(d, mention))

    def _draft(self, draft: Draft, mention: Mention) -> None:
        if mention not in draft.state(self._stream).mentions:
            draft.add(self._stream, places.record_of(mention))

    def _decided_on(self, wish: Wish, verdict: Verdict) -> str | None:
        """The effect that a decision is about. Its reviewer may have changed the arguments."""
        if verdict.action == "join":
            return verdict.effect_id
        for m in reversed(self._stream.state.mentions):
            here = m.how == "asked" and places.is_same_call(m, wish.place)
            if here and m.tool == wish.tool and m.fingerprint != wish.fingerprint:
                effect = self._keys[m.effect_id].state[m.effect_id]
                return effect.id if effect.approval else None
        return None

    async def _decide(self, id: str, decision: Decision, call: Call | None) -> None:
        """The first decision stands, so a later one changes nothing."""
        effect, decisions, app = self._effect(id), self.worker.decisions, self.worker.app
        if decision.effect_id not in (None, id):
            return
        # A decision that names no effect may be an old one, and renews none that has expired.
        if not (decision.effect_id or places.is_undecided(effect)):
            return
        with contextlib.suppress(Conflict):
            if decision.approved and call:
                changes = (decision.changes or {}) if decision.effect_id else call.request.args
                await decisions.approve(app, id, decision.by, changes, None)
            else:
                await decisions.deny(app, id, decision.by, decision.reason)

    def _is_ours(self, effect: Effect, run: Run | None) -> bool:
        """Whether its outcome can be had without asking for it anew."""
        if effect.state in ("refused", "dropped"):
            return True
        return run is None and (self._block is None or self._block.id in effect.members)

    async def _attend(self, call: ModelCall, wish: Wish, id: str) -> Answer:
        await self._note(wish.mention(id, "asked"))
        stream, effect = self._keys[id], self._effect(id)
        call.effect_id, call.patience = id, max(call.patience, effect.contract.wait)
        effect = await self._effects.attend(stream, effect, call.live, False, None)
        answer = self._effects.answer(stream, effect)
        sharing.require_as_asked(effect, call.request)
        return answer

    async def _enter(
        self, call: ModelCall, wish: Wish, verdict: Verdict, run: Run | None, consent: bool
    ) -> Answer:
        def enter(draft: Draft, key: Stream[Key], effect: Effect, is_new: bool) -> None:
            if call.gone:
                raise Unavailable("Its caller has left, so nothing was sent.")
            if self._admit(wish) != verdict or (is_new and verdict.action == "join"):
                call.drafted = False
                raise _Overtaken()
            self._keys[effect.id], call.is_repeat = key, not is_new
            self._draft(draft, wish.mention(effect.id, "asked"))

        request = call.request
        if not wish.keyed:
            key = self._effect(verdict.effect_id).key if verdict.effect_id else wish.key
            request = call.request = request._replace(key=key)
        if consent:
            call.request = request._replace(approval="its framework asked for one")
        call.rider = Rider(self._stream, enter)
        try:
            async with self._turn(run) as inside:
                return await (asking.ask(inside, call) if inside else self._effects.call(call))
        finally:
            call.request, call.rider = request, None

    @contextlib.asynccontextmanager
    async def _turn(self, run: Run | None) -> AsyncIterator[Run | None]:
        workflows, own = self.worker.workflows, None
        if run is None and self._block:
            run = own = await workflows.enter(Caller(), self._block)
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

    def take_back(self, call: Call) -> None:
        """A framework's way to call a tool is good only while its run is at that call."""
        id = call.effect_id or ""
        if id and (ours := local(self._store.key(id), id)) and ours.live is call.live:
            ours.live = None
