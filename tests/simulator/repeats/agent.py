"""The adapters' real `Guard`, driven as the one for Pydantic AI drives it, with a scripted history.

The history is saved outside the process, so any process can resume it.
"""

import asyncio
import itertools
import re

import onceward as ow
from onceward._app.execute.calling import play_async
from onceward._contracts.hints import Hints
from onceward._core.dedup.conversation_position import Item, Stamp, place_of, wording
from onceward._runtime.ports import Code
from onceward.integrations._agents import words
from onceward.integrations._agents.guard import Guard, Use
from onceward.integrations._agents.sender import Dialect, ToolError
from onceward.integrations._agents.tenancy import Context

from ..mishaps.host import App
from ..plan import TIMEOUT
from . import site
from .client import SILENCE, Call, Client, Reply
from .server import UpstreamError

_PARAMETERS = {"what": {}, "text": {}, "idempotency_key": {}}
_ALLOW, _END = "allow", "end"  # in place of a call's arguments


class Model(Client):
    def __init__(self, world, script):
        super().__init__(world, script)
        self._history, self._stamp, self._request = [], Stamp(), ""
        self._ids = itertools.count(1)

    def _hear_user(self, text):
        self._history.append(Item("user", text))
        self._stamp = Stamp(f"request-{next(self._ids)}")

    async def _carry_out(self, task, wishes):
        self._request = f"Do {wishes[0].id} and the rest."
        self._hear_user(self._request)
        await super()._carry_out(task, wishes)
        place = place_of(self.name, self._history, "", "", self._stamp)
        while (await self._exchange([Call(wishes[-1], _END, None, place)]))[0][0].kind != "success":
            await asyncio.sleep(0.5)
        self._history.append(Item("model", "Done."))

    def _forget(self, wishes):
        if forgot := super()._forget(wishes):
            self._history = []
            self._hear_user(self._request)
        return forgot

    async def _respond(self, calls):
        if allowing := [call._replace(arguments=_ALLOW) for call in calls if call.repeats]:
            await self._run(allowing)
        self._world.judge.calling(self, calls)
        return await self._run(calls)

    async def _run(self, calls):
        """One response. If it is held or cut short, it is resumed, or else the user speaks."""
        named = [(f"call-{next(self._ids)}", _wording(call)) for call in calls]
        self._history.append(Item("model", calls=tuple(named)))
        self._stamp = self._stamp.next()
        places = [place_of(self.name, self._history, *name, self._stamp) for name in named]
        calls = [call._replace(place=place) for call, place in zip(calls, places, strict=True)]
        while True:
            replies, restarted = await self._exchange(calls)
            for call, reply in zip(calls, replies, strict=True):
                if call.arguments != _ALLOW:
                    self._world.judge.replied(self, call, reply)
            if not any(reply.kind in ("silence", "held") for reply in replies):
                self._history += [Item("result")] * len(calls)
                return replies, restarted
            if restarted or self._random.random() < 0.5:
                self._hear_user("Go on.")
                return [r if r.kind == "held" else SILENCE for r in replies], restarted
            self._world.met.add("client: resume")
            await asyncio.sleep(self._random.uniform(0, 0.5))


def _wording(call):
    if call.arguments == _ALLOW:
        return wording(words.REPEAT, {"effect_id": call.repeats})
    return wording(call.wish.tool.name, call.arguments)


class Site(site.Site):
    Client = Model

    def _code(self):
        async def lookup():
            receipt = await self.world.servers.find(ow.current().effect_id)
            return receipt or ow.ABSENT

        contracts = {
            tool.name: tool.terms
            | {"timeout": TIMEOUT}
            | ({"key": "what"} if tool.has("key") else {})
            | ({"lookup": lookup} if tool.has("lookup") else {})
            for tool in self.world.plan.tools
            if tool.kind not in ("none", "harmless")
        }
        self._guard = Guard(app := App(), contracts, False, Dialect(lambda value: value))
        return Code(app._tools, {})

    async def open(self):
        await self.host.ask(lambda _: asyncio.sleep(0))

    async def close(self):
        await asyncio.wrap_future(self.host.stop())

    async def answer(self, client, call):
        try:
            if call.arguments == _END:
                await play_async(self._guard.finish(call.place, Context()))
            elif call.arguments == _ALLOW:
                await play_async(self._guard.allow_repeat(call.place, Context(), call.repeats))
            else:
                return await self._use(call)
        except (ow.Held, ow.Unavailable):  # the run fails
            return SILENCE
        return Reply("success")

    async def _use(self, call):
        async def run(changes):
            id = ow.current().effect_id
            try:
                wish = self.world.judge.sending(id, call.wish.id)
                return await self.world.servers.write(self, wish, id)
            except UpstreamError as error:
                raise ToolError(str(error)) from None

        tool, arguments = call.wish.tool, call.arguments
        use = Use(tool.name, arguments, _PARAMETERS, call.place, run, True, timeout=TIMEOUT)
        use = use._replace(
            passed=list(arguments), hints=Hints(idempotent=tool.has("harmless") or None)
        )
        outcome = await play_async(self._guard.call(use))
        self.world.faults.strike(self, call.wish.id, "reply")  # before the framework has saved it
        await asyncio.sleep(0)
        return _read(call, outcome)


def _read(call, outcome):
    if outcome.hold:
        return Reply("held", outcome.hold["message"])
    text = outcome.text or str(outcome.value)
    id, mark = (_first(pattern, text) for pattern in (r'effect_id "(.+?)"', r"receipt-\d+\."))
    if not outcome.failed:
        return Reply("success", text, id, mark)
    if "has succeeded already" in text:
        return Reply("repeat", text, id, mark)
    if "asked for with other arguments" in text:
        return Reply("conflict", text)
    if "This call was not sent" in text:
        text = text.replace("The same call of", f"An earlier call of {call.wish.what} and")
        return Reply("earlier", text, id, mark)
    return Reply("error" if "answered with an error" in text else "not sent", text)


def _first(pattern, text):
    return next(iter(re.findall(pattern, text)), None)
