"""A program under test, in one of its releases, on the public API alone.

Each mishap has a workflow and tools of its own, so that what comes of it can be told apart.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, create_model

import onceward as ow

from .. import terms
from ..client import NoReply
from ..provider import Request
from ..supplier import CONTRACTS, TIMES, Supplier
from . import plan
from .marks import BEGIN, GO, STRUCK, WAITING, Marks
from .plan import BALANCE, DEPOSIT, NEW_PRICE, POSTAGE, PRICE, Job, Mishap, Release, Stage

_DEDUPES = CONTRACTS[terms.DEDUPLICATING]


class Parcel(BaseModel):
    grams: int


class NoCourier(Exception):
    """A step's own way to say no."""


def _old() -> None: ...
def _new() -> None: ...
def _mended() -> None: ...


class Depot:
    """One to a process. `die` kills that process."""

    def __init__(
        self,
        app: ow.App,
        supplier: Supplier,
        jobs: list[Job],
        release: Release,
        marks: Marks,
        die: Callable[[], None],
    ) -> None:
        self._app, self._supplier, self._release = app, supplier, release
        self._marks, self._die = marks, die
        self._jobs = {job.id: job for job in jobs}
        self._tries: Counter[str] = Counter()
        mishaps = dict.fromkeys(job.mishap for job in jobs)
        if Mishap.MODEL_FIELD in mishaps and release.has(Mishap.MODEL_FIELD):
            fields: dict[str, Any] = {"grams": int, "fragile": (bool, False)}
            globals()["Parcel"] = create_model("Parcel", __module__=__name__, **fields)
        # All releases are in this one file, so each declares something that the others lack.
        app.step({Release.OLD: _old, Release.NEW: _new, Release.MENDED: _mended}[release])
        self._courier = app.step(name="courier")(self._courier_step())
        self._workflows = {mishap: self._workflow(mishap) for mishap in mishaps}

    async def begin(self, job: Job) -> None:
        """Every worker does, so a job is also asked for by code that it did not begin with."""
        await self._marks.wait(job, BEGIN)
        while True:
            with contextlib.suppress(ow.Unavailable):
                with contextlib.suppress(ow.Held, ow.Aborted):
                    await self._workflows[job.mishap].start(job.id)
                return
            await asyncio.sleep(0.1)

    def _workflow(self, mishap: Mishap) -> Any:
        charge, weigh = self._charge(mishap), self._weigh(mishap)
        till = self._till(mishap) if mishap in plan.AT_THE_TILL else None

        async def ship(id: str) -> None:
            job, change = self._jobs[id], mishap if self._release.has(mishap) else None
            if change is Mishap.RAISES_EARLY:
                raise ValueError("Such orders are no longer taken.")
            parcel = await weigh(id)
            if change is Mishap.ADDED_EFFECT:
                await charge(job.item(plan.INSURANCE), parcel)
            if till:
                receipt = await till(job.item(DEPOSIT))
                # One that is declined has no use for the receipt, until its refund does.
                await charge(job.item(BALANCE), parcel, PRICE if job.declined else receipt + 0)
            else:
                dearer = {"cents": NEW_PRICE} if change is Mishap.CHANGED_ARGUMENTS else {}
                await charge(job.item(DEPOSIT), parcel, **dearer)
                await self._between(job, change, lambda part: charge(job.item(part), parcel))
                await charge(job.item(BALANCE), parcel)
            await charge.on_commit(job.item(POSTAGE), parcel)

        async def ship_with_note(id: str, note: str = "") -> None:
            await ship(id)

        widened = mishap is Mishap.OPTIONAL_PARAMETER and self._release.has(mishap)
        function: Any = ship_with_note if widened else ship
        return self._app.workflow(name=mishap.workflow, key="id")(function)

    async def _between(self, job: Job, change: Mishap | None, pay: Callable[[str], Any]) -> None:
        """The deposit stands by now, so that there is something to undo."""
        if job.mishap in (Mishap.STEP_FLAKY, Mishap.STEP_DOWN, Mishap.STEP_CAUGHT):
            try:
                await self._courier(job.id)
            except NoCourier:
                await pay(plan.FALLBACK)
        if job.stage is Stage.OPEN:
            self._marks.set(job, WAITING)
            await self._marks.wait(job, GO)
        if change is Mishap.BUG:
            self._marks.set(job, STRUCK)
            job._asdict()["adress"]
        if change is Mishap.STEP_KILLS:
            await self._courier(job.id)

    def _courier_step(self) -> Any:
        async def courier(id: str) -> None:
            job = self._jobs[id]
            self._tries[id] += 1
            fails = {
                Mishap.STEP_FLAKY: self._tries[id] <= 2,
                Mishap.STEP_DOWN: not self._marks.has(job, GO),
                # A re-run that asked again would go another way.
                Mishap.STEP_CAUGHT: not self._marks.has(job, WAITING),
                Mishap.STEP_KILLS: True,
            }
            if not fails[job.mishap]:
                return
            self._marks.set(job, STRUCK)
            if job.mishap is Mishap.STEP_KILLS:
                self._die()
            if job.mishap is Mishap.STEP_CAUGHT:
                raise NoCourier("None is free.")
            raise ConnectionResetError("The courier's service hung up.")

        return courier

    def _weigh(self, mishap: Mishap) -> Any:
        async def weigh(id: str) -> Parcel:
            return Parcel(grams=500)

        async def weigh_with_tare(id: str, tare: int = 0) -> Parcel:
            return Parcel(grams=500 - tare)

        widened = mishap is Mishap.OPTIONAL_PARAMETER and self._release.has(mishap)
        function: Any = weigh_with_tare if widened else weigh
        return self._app.step(name=mishap.tool("weigh"))(function)

    def _charge(self, mishap: Mishap) -> Any:
        name, change = mishap.tool(plan.CHARGE), mishap if self._release.has(mishap) else None

        async def charge(item: str, parcel: Parcel, cents: int = PRICE) -> int:
            return await self._send(name, item, cents)

        async def with_rush(
            item: str, parcel: Parcel, cents: int = PRICE, rush: bool = False
        ) -> int:
            return await self._send(name, item, cents)

        async def dearer(item: str, parcel: Parcel, cents: int = NEW_PRICE) -> int:
            return await self._send(name, item, cents)

        def is_signed_for(item: str) -> bool:
            job = self._owner(item)
            waits = job.stage is Stage.HELD or mishap in (Mishap.WRONG_CORRECTION, Mishap.REPEATED)
            return waits and item == job.item(BALANCE)

        others: dict[Mishap | None, Any] = {
            Mishap.OPTIONAL_PARAMETER: with_rush,
            Mishap.CHANGED_DEFAULT: dearer,
        }
        known_as = mishap.tool("bill") if change is Mishap.RENAMED_TOOL else name
        declare = self._app.tool(
            name=known_as, key="item", approval=is_signed_for, **TIMES, **_DEDUPES
        )
        return self._with_refund(mishap, declare(others.get(change, charge)))

    def _till(self, mishap: Mishap) -> Any:
        name = mishap.tool(plan.TILL)

        async def till(item: str) -> int:
            await self._supplier.send(Request(name, ow.current().effect_id, item, cents=PRICE), {})
            raise NoReply("Its reply never gets through.")

        return self._with_refund(mishap, self._app.tool(name=name, key="item", **TIMES)(till))

    def _with_refund(self, mishap: Mishap, tool: Any) -> Any:
        name = mishap.tool(plan.REFUND)

        async def refund(result: int, item: str) -> Any:
            request = Request(name, ow.current().effect_id, item, undoes=result)
            return await self._supplier.send(request, _DEDUPES)

        tool.undo(name=name, **TIMES, **_DEDUPES)(refund)
        return tool

    async def _send(self, tool: str, item: str, cents: int) -> int:
        job = self._owner(item)
        last = item == job.item(POSTAGE)
        if last and job.stage is Stage.COMMITTING and not self._marks.has(job, GO):
            self._marks.set(job, WAITING)
            raise ow.NotSent("The post office is closed.")
        id, declined = ow.current().effect_id, last and job.declined
        request = Request(tool, id, item, declined=declined, cents=cents)
        receipt: int = await self._supplier.send(request, _DEDUPES)
        return receipt

    def _owner(self, item: str) -> Job:
        return next(job for job in self._jobs.values() if job.owns(item))
