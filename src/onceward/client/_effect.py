"""Runs a function as one effect, under the rules that the site keeps."""

import asyncio
import json
import uuid
from collections.abc import Awaitable, Callable

from .._core.effect.no_result import NoResult, of_error, of_failure, of_unfinished
from .._core.errors import Conflict, Error, Held, Invalid, NotSent, Refused
from .._core.records.types import Json
from .._tasks import elapsed
from ._values import encoded

LONGEST_RETRY_AFTER = 86400
MOST_UNREPORTED = 1000
ROOM = 200  # that the rest of an outcome takes

# Posts a request, and gives its reply with the time at which it left.
Ask = Callable[[str, Json], Awaitable[tuple[Json, float]]]
Call = Callable[[str], Awaitable[Json]]


class Effects:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._attempts: set[asyncio.Task[Json]] = set()
        # By tool and key. Nobody else knows these, so without them the effect would stay held.
        self._unreported: dict[tuple[str, str], Json] = {}

    async def drain(self) -> None:
        earlier = dict(self._unreported)  # the others will have had their patience just now
        reports = (self._report(name, report) for name, report in earlier.items())
        await asyncio.gather(*reports, return_exceptions=True)
        while self._attempts:
            await asyncio.wait(self._attempts)
        self._unreported.clear()

    async def run(self, intent: dict[str, Json], call: Call, wait: float) -> Json:
        give_up, gone = elapsed() + wait, asyncio.Event()
        while True:
            # A caller that gives up does not cancel an attempt, nor the report of its outcome.
            task = asyncio.create_task(self._attempt(intent, call, gone))
            self._attempts.add(task)
            task.add_done_callback(self._attempts.discard)
            try:
                standing, cause = await asyncio.shield(task)
            except asyncio.CancelledError:
                gone.set()
                raise
            id, state = standing["effect_id"], standing["state"]
            if state == "confirmed":
                return standing["result"]
            if state == "refused":
                raise Refused(standing["reason"], effect_id=id) from cause
            if state != "wait" or elapsed() + standing["retry_after"] > give_up:
                why = standing.get("reason", f"{intent['tool']} (effect {id}) has no outcome yet.")
                raise _held(why, id) from cause
            await asyncio.sleep(standing["retry_after"])

    async def _attempt(
        self, intent: dict[str, Json], call: Call, gone: asyncio.Event
    ) -> tuple[Json, Exception | None]:
        name = intent["tool"], intent["key"]
        if report := self._unreported.get(name):
            await self._report(name, report)
        leave, asked = await self._ask("intend", {**intent, "token": uuid.uuid4().hex})
        if leave["state"] != "send":
            return leave, None
        cause = None
        try:
            if gone.is_set():
                raise NotSent("its caller had given up")
            if elapsed() - asked >= leave["start_within"]:
                raise NotSent("its leave to send came too late")
            async with asyncio.timeout(intent["timeout"]):
                result = await call(leave["send_as"])
        except Exception as error:
            outcome, cause = _of_error(error), error
        else:
            outcome = _of_result(result)
        report = {"effect_id": leave["effect_id"], "attempt": leave["attempt"], **outcome}
        return await self._report(name, report), cause

    async def _report(self, name: tuple[str, str], report: Json) -> Json:
        self._unreported.pop(name, None)
        try:
            return (await self._ask("observe", report))[0]
        except Error as error:
            if not isinstance(error, Conflict | Invalid):
                self._unreported[name] = report
                if len(self._unreported) > MOST_UNREPORTED:
                    del self._unreported[next(iter(self._unreported))]
            id = report["effect_id"]
            why = f"The outcome of {name[0]} (effect {id}) is not recorded yet. {error}"
            raise _held(why, id) from error


def _of_result(result: Json) -> dict[str, Json]:
    if isinstance(result, Refused | NotSent):
        return _of_error(result)
    if result is NoResult.ABSENT:
        return {"seen": "unknown", "note": f"{result!r}, which only a lookup can return"}
    if isinstance(result, NoResult):
        return {"seen": result.value}
    if reply := of_unfinished(result) or of_failure(result):
        return {"seen": reply.seen, "note": reply.note}
    try:
        result = json.loads(encoded({"result": result, "rest": " " * ROOM}))["result"]
    except Invalid as error:
        return {"seen": "confirmed", "unstorable": str(error)}
    return {"seen": "confirmed", "result": result}


def _of_error(error: Exception) -> dict[str, Json]:
    reply = of_error(error)
    pause = min(reply.retry_after, LONGEST_RETRY_AFTER)
    return {"seen": reply.seen, "note": reply.note, "stored": reply.stored, "retry_after": pause}


def _held(why: str, id: str) -> Held:
    advice = "Do not repeat it in another form: ask for it again under the same key."
    return Held(f"{why} {advice}", reason=why, effect_id=id)
