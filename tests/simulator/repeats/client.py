"""A model, or a client that acts like one. It knows only what its replies have said.

It tries again blindly after an error or a silence. It heeds a reply that says that an earlier call
has succeeded, or may have acted.
"""

import asyncio
import itertools
import re
from functools import partial
from typing import NamedTuple

from onceward._tasks import settle

from .plan import Wish

MOST_RERUNS = 2


class Call(NamedTuple):
    wish: Wish
    arguments: dict
    repeats: str | None  # the effect that it repeats on purpose
    place: object = None  # in an agent's conversation


class Reply(NamedTuple):
    # success, error or silence; or the door's own: repeat, earlier (facts about other calls),
    # held, conflict or not sent
    kind: str
    text: str = ""
    effect_id: str | None = None
    mark: str | None = None  # by which the client tells the success that it names from others


SILENCE = Reply("silence")


class Retries(list):
    """Wishes to try again, unless a reply has said by then that they are done."""


class Belief:
    """What the client takes to have become of a wish."""

    def __init__(self):
        self.state = "open"  # or done; or left, with no knowing whether it happened
        self.asked = False
        self.wording = 0
        self.repeats = None
        self.doubted = None  # the effect that may have acted
        self.unanswered = (
            False  # a re-run got no outcome for it, and had sent it anew or forgotten it
        )


class Client:
    def __init__(self, world, script):
        self.name, self.script = script.id, script
        self.site = None
        self.finished = False
        # It is running its task again over a call that no other process can know of. So it keeps
        # to that process, or to one that is started in its place.
        self.is_tied = False
        self._world, self._random = world, world.random
        self._beliefs = {}
        self._credited = {}  # the mark of each success that it has heard of, with its wish
        self._serial = itertools.count(1)
        self._interruption = None
        self._reruns = 0

    def interrupt(self, how):
        if self._interruption:
            settle(self._interruption, how)

    async def work(self):
        for task in self.script.tasks:
            wishes = [wish for response in task for wish in response]
            self._beliefs |= {wish: Belief() for wish in wishes}
            await self._carry_out(task, wishes)
        self.finished = True

    async def _carry_out(self, task, wishes):
        await self._do(task)
        self.is_tied = False
        for wish in wishes:
            await self._ask_the_user(wish)

    async def _ask_the_user(self, wish):
        """They find out what an error has done, and have the write repeated if that is nothing."""
        belief = self._beliefs[wish]
        while belief.state == "left" and (id := belief.doubted) and self._random.random() < 0.7:
            if await self._world.has_happened(wish):
                return
            belief.state, belief.repeats, belief.doubted = "open", id, None
            await self._do([[wish]])

    async def _do(self, task):
        queue = list(task)
        while queue:
            for wish in queue[0]:
                # Nothing could tell a deliberate repeat from a retry while the first is in doubt.
                if self._follows_a_doubt(wish) and self._beliefs[wish].state == "open":
                    self._beliefs[wish].state = "left"
            wishes = [wish for wish in queue[0] if self._is_wanted(wish)]
            if isinstance(queue.pop(0), Retries):
                wishes = [wish for wish in wishes if self._beliefs[wish].state != "done"]
            if early := [wish for wish in wishes if self._earlier(wish, "open")]:
                queue.append(early)
            if not (wishes := [wish for wish in wishes if wish not in early]):
                await asyncio.sleep(0.01)
                continue
            await asyncio.sleep(self._random.uniform(0, self.script.thinks))
            calls = [self._call(wish) for wish in wishes]
            replies, restarted = await self._respond(calls)
            again = [c.wish for c, r in zip(calls, replies, strict=True) if not self._heed(c, r)]
            doubts = [
                call.wish
                for call, reply in zip(calls, replies, strict=True)
                if self._is_in_doubt(call.wish, reply)
            ]
            queue = self._react(task, queue, again, doubts, restarted)
            if any(reply.kind in ("held", "not sent", "conflict") for reply in replies):
                await asyncio.sleep(self._random.uniform(0.2, 1))
            elif doubts and self._random.random() < 0.1:
                await asyncio.sleep(self._random.uniform(2, 4))

    def _is_wanted(self, wish):
        return self._beliefs[wish].state != "left" and not self._earlier(wish, "left")

    def _follows_a_doubt(self, wish):
        before = itertools.takewhile(lambda other: other != wish, self._beliefs)
        like = (self._beliefs[w] for w in before if w.what == wish.what)
        return self._earlier(wish, "left") or any(b.state == "done" and b.unanswered for b in like)

    def _earlier(self, wish, state):
        before = itertools.takewhile(lambda other: other != wish, self._beliefs)
        return any(w.what == wish.what and self._beliefs[w].state == state for w in before)

    def _is_in_doubt(self, wish, reply):
        unclear = reply.kind in ("error", "silence", "held")
        return unclear and self._beliefs[wish].state == "open"

    def _react(self, task, queue, again, doubts, restarted):
        """The responses that are to come."""
        how = self._random.choice(self.script.reactions) if doubts else "retry"
        may_rerun = self._reruns < MOST_RERUNS and any(not w.tool.has("harmless") for w in doubts)
        if may_rerun and (how == "rerun" or restarted):
            self._reruns += 1
            self._world.met.add(f"client: {'restart' if restarted else how}")
            if restarted:
                self._forget([wish for response in task for wish in response])
            self._world.note(f"{self.name} runs its task again")
            self.is_tied = self.is_tied or not any(map(self._world.judge.has_trace, doubts))
            return list(task)
        if doubts and how != "rerun":
            self._world.met.add(f"client: {how}")
        for belief in map(self._beliefs.get, doubts):
            if how == "reword":
                belief.wording, belief.repeats = next(self._serial), None
            elif how == "drop":
                belief.state = "left"
        again = Retries(again)
        return [*queue, again] if how == "put off" else [again, *queue]

    def _forget(self, wishes):
        """Unless it has reworded or repeated a call: nothing could match those up afterwards."""
        whats = [wish.what for wish in self._beliefs]
        can = all(whats.count(w.what) == 1 and not self._beliefs[w].wording for w in wishes)
        if can:
            self._world.met.add("client: forgot its task")
            self._credited = {id: w for id, w in self._credited.items() if w not in wishes}
            for wish in wishes:
                self._beliefs[wish].repeats = None
        return can

    def _call(self, wish):
        belief, tokens = self._beliefs[wish], self.script.tokens
        belief.asked = True
        arguments = {"what": wish.what, "text": f"wording-{belief.wording}"}
        if tokens != "none" and not wish.tool.has("key"):
            arguments["idempotency_key"] = wish.id + f"-{next(self._serial)}" * (tokens == "new")
        return Call(wish, arguments, belief.repeats)

    async def _respond(self, calls):
        """The replies, and whether the client was restarted meanwhile."""
        self._world.judge.calling(self, calls)
        replies, restarted = await self._exchange(calls)
        for call, reply in zip(calls, replies, strict=True):
            self._world.judge.replied(self, call, reply)
        return replies, restarted

    async def _exchange(self, calls):
        world, loop = self._world, asyncio.get_running_loop()
        site = self.site = await world.site_for(self)
        world.note(f"{self.name} calls {site.process.name}: {', '.join(map(_told, calls))}")
        futures, self._interruption = [loop.create_future() for _ in calls], loop.create_future()
        cancels = [
            site.submit(self, call, partial(settle, future))
            for call, future in zip(calls, futures, strict=True)
        ]
        await asyncio.wait(
            [asyncio.gather(*futures), self._interruption],
            timeout=self.script.patience,
            return_when=asyncio.FIRST_COMPLETED,
        )
        how = self._interruption.result() if self._interruption.done() else None
        replies = [future.result() if future.done() else SILENCE for future in futures]
        for call, cancel, reply in zip(calls, cancels, replies, strict=True):
            if reply is SILENCE:
                cancel()
            world.note(f"{self.name} gets for {call.wish.id}: {reply.kind} {reply.text}")
        if how == "restart":
            world.restart(self)
        return replies, how == "restart"

    def _heed(self, call, reply):
        """Whether there is no more to do for this call."""
        wish, belief = call.wish, self._beliefs[call.wish]
        is_open = wish.tool.has("harmless") or wish not in self._credited.values()
        belief.unanswered = is_open and reply.kind in ("silence", "held")
        if reply.kind == "success":
            self._credit(wish, reply.mark)
            return True
        if reply.kind == "repeat":
            if self._credited.get(reply.mark, wish) == wish or belief.state == "done":
                self._credit(wish, reply.mark)
                return True
            belief.repeats = reply.effect_id
            self._world.met.add("client: repeat on purpose")
            return False
        if reply.kind == "conflict":
            belief.wording = int(re.findall(r"wording-(\d+)", reply.text)[0])
        if reply.kind == "earlier":
            for fact in reply.text.split("An earlier call of")[1:]:
                self._learn(fact, reply)
        return belief.state != "open" and reply.kind == "earlier" and wish.what in reply.text

    def _learn(self, fact, reply):
        """Of an earlier call, which it knows by the arguments that are quoted."""
        named = next(iter(re.findall(r"Its effect is ([\w-]+)", fact)), None)
        effect_id, mark = named or reply.effect_id, named or reply.mark
        quoted = (w for w, b in self._beliefs.items() if w.what in fact and b.state != "done")
        if mark in self._credited or not (wish := next(quoted, None)):
            return
        belief = self._beliefs[wish]
        if "has succeeded" in fact:
            belief.wording = int(re.findall(r"wording-(\d+)", fact)[0])
            self._credit(wish, mark)
        else:
            belief.state, belief.doubted = "left", effect_id
            self._world.judge.left_in_doubt(wish)

    def _credit(self, wish, mark):
        """An effect that is new to it, for a wish that is done, is that of a later repeat."""
        if self._beliefs[wish].state == "done" and mark not in self._credited:
            later = (w for w, b in self._beliefs.items() if b.asked and b.state != "done")
            if not wish.tool.has("harmless"):
                wording = self._beliefs[wish].wording
                wish = next((other for other in later if other.what == wish.what), wish)
                self._beliefs[wish].wording = wording
        belief = self._beliefs[wish]
        if belief.state != "done":
            self._world.judge.believed(wish)
        belief.state, belief.repeats = "done", None
        if mark:
            self._credited.setdefault(mark, wish)


def _told(call):
    return f"{call.wish.id} {call.wish.tool.name} {call.repeats or call.arguments}"
