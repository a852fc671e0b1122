"""An app that the released version begins work in, and that this version goes on with.

As a program: before|after DEPLOY JOURNAL OWNER_URL. `before` uses only what was released, and is
killed with its work open. `after` prints what became of each case. A case is one kind of call in
one kind of work, and has tools of its own. They write each request that they send to the journal.
"""

import asyncio
import dataclasses
import json
import os
import sys
import tempfile
import uuid
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from pydantic import BaseModel

import onceward as ow

STAGE, DEPLOY, JOURNAL, OWNER_URL = sys.argv[1:] if __name__ == "__main__" else [""] * 4
BEFORE = STAGE == "before"
GROWN = not BEFORE and DEPLOY == "new option"
DEFAULT = "express" if not BEFORE and DEPLOY == "new default" else "post"

DEPLOYS = ("same code", "new option", "new default")
KEYED = ("zoned key", "decimal key", "uuid key", "nfd key", "model key", "dataclass key")
KEYLESS = ("keyless text", "keyless spelt", "keyless model")
INNER = (
    *("step", "step with model", "nested", "nested with model", "nested with key", "branches"),
    *("staged key", "staged text", "staged spelt", "staged model", "message"),
)
CASES = [
    *((work, call) for work in ("finished call", "pruned call") for call in KEYED),
    *(("held call", call) for call in (*KEYED, *KEYLESS)),
    *((work, call) for work in ("finished workflow", "pruned workflow") for call in KEYED),
    *(
        (work, call)
        for work in ("open workflow", "held block")
        for call in (*KEYED, *KEYLESS, *INNER)
    ),
    *(("held workflow", call) for call in ("zoned key", "keyless model", "nested", "staged key")),
]


class Parcel(BaseModel):
    order: str
    by: str = DEFAULT
    if GROWN:
        gift: bool = False


@dataclasses.dataclass
class Label:
    order: str
    by: str = DEFAULT
    if GROWN:
        gift: bool = False


UPPER = "6F9619FF-8B86-D011-B42D-00C04FC964FF"
ZONED = datetime(2030, 1, 2, 13, tzinfo=ZoneInfo("Europe/Berlin"))
VALUES = {
    "zoned key": ZONED,
    "decimal key": Decimal("7.50"),
    "uuid key": UPPER,
    "nfd key": "jose\u0301",
    "model key": Parcel(order="7"),
    "dataclass key": Label("7"),
    "nested with key": UPPER,
    "staged key": ZONED,
    "keyless spelt": ZONED,
    "staged spelt": ZONED,
}


def note(case, what):
    with open(JOURNAL, "a") as journal:
        journal.write(json.dumps([case, what]) + "\n")


def taking(kind, body):
    """A function of one value of that type, with the options that this deploy has."""

    async def released(value: kind, by: str = DEFAULT) -> str:
        return await body(value)

    async def grown(value: kind, by: str = DEFAULT, gift: bool = False) -> str:
        return await body(value)

    return grown if GROWN else released


class Case:
    def __init__(self, app, work, call):
        self.app, self.work, self.call = app, work, call
        self.name = name = f"{work}/{call}"
        self.paused = asyncio.Event()
        has_model = "model" in call or call == "branches"
        self.value = VALUES.get(call, Parcel(order="7") if has_model else "7")
        kind, key = type(self.value), "value" if call.endswith(" key") else None

        async def send(_):
            note(name, "sent")
            if BEFORE and work == "held call":
                raise TimeoutError("no reply")
            return "receipt"

        async def draw(_):
            note(name, "drawn")
            return uuid.uuid4().hex

        async def unsure() -> None:
            note(name, "unsure")
            raise TimeoutError("no reply")

        async def take_back(result) -> None:
            note(name, "undone")

        async def whole(order: str) -> str:
            return await self.body()

        wait = {"wait": 0} if work == "held call" else {}
        self.send = app.tool(taking(kind, send), name=f"{name}/send", key=key, **wait)
        self.send.undo(take_back)
        self.unsure = app.tool(unsure, name=f"{name}/unsure", wait=0)
        self.draw = app.step(taking(kind, draw), name=f"{name}/draw")
        self.inner = app.workflow(taking(kind, self.send), name=f"{name}/inner", key=key)
        self.whole = app.workflow(whole, name=name, key="order")
        if call == "message":
            app.inbox(work.replace(" ", "-"))(self.receive)

    async def receive(self, message, tx):
        note(self.name, "sent")

    async def body(self):
        if self.call.startswith("step"):
            await self.draw(self.value)
        if self.call.startswith("nested"):
            await self.inner(self.value)
        elif self.call.startswith("staged"):
            await self.send.on_commit(self.value)
        elif self.call == "branches":
            await asyncio.gather(self.branch())
        elif self.call == "message":
            await self.app.send(self.work.replace(" ", "-"), {"order": "7"}, key=UPPER)
        else:
            await self.send(self.value)
        if self.work.startswith("held"):
            await self.unsure()
        elif BEFORE:
            self.paused.set()
            await asyncio.Event().wait()
        return "receipt"

    async def branch(self):
        await self.draw(self.value)
        await self.send(self.value)

    async def ask(self):
        if self.work.endswith("call"):
            return await self.send(self.value)
        if self.work == "held block":
            async with self.app.begin(self.name):
                return await self.body()
        if self.work.startswith(("finished", "pruned")):
            return await self.inner(self.value)
        return await self.whole("7")

    async def begin(self):
        if self.work == "open workflow":
            self.task = asyncio.create_task(self.ask())
            await self.paused.wait()
            return
        try:
            await self.ask()
        except ow.Held as held:
            note(self.name, {"held": held.effect_id})

    async def go_on(self, held):
        if self.work == "held call":  # it is asked for again while it is still unknown
            try:
                return await self.ask()
            except ow.Held as again:
                return "receipt" if again.effect_id == held else f"another effect: {again}"
        if held:
            await self.app.resolve(held, happened=True, by="ana")
        if self.work == "open workflow":  # a worker takes it up, with its stored arguments
            while (await self.app.status(f"{self.name}:7")).state in ("open", "committing"):
                await asyncio.sleep(0.1)
        result = await self.ask()
        while self.call == "message" and [self.name, "sent"] not in journal():
            await asyncio.sleep(0.1)
        return result


def journal():
    with open(JOURNAL) as lines:
        return [json.loads(line) for line in lines]


def prune():
    from typer.testing import CliRunner

    from onceward._cli import cli
    from onceward._cli import prune as command

    command.YOUNGEST = 0
    folder = tempfile.mkdtemp(dir=os.path.dirname(JOURNAL))
    words = ["prune", folder, "--database-url", OWNER_URL, "--older-than", "0s"]
    done = CliRunner().invoke(cli, words)
    assert done.exit_code == 0, done.output


async def before(cases):
    await asyncio.gather(*(case.begin() for case in cases if case.work.startswith("pruned")))
    await asyncio.to_thread(prune)
    await asyncio.gather(*(case.begin() for case in cases if not case.work.startswith("pruned")))
    print(json.dumps(ow.__file__), flush=True)
    os._exit(0)


async def after(cases):
    held = {case: what["held"] for case, what in journal() if isinstance(what, dict)}

    async def outcome(case):
        try:
            return await asyncio.wait_for(case.go_on(held.get(case.name)), 60)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    outcomes = await asyncio.gather(*map(outcome, cases))
    print(json.dumps({case.name: told for case, told in zip(cases, outcomes, strict=True)}))


async def main():
    app = ow.App("shop", lease=2)
    cases = [Case(app, work, call) for work, call in CASES]
    async with app:
        await (before if BEFORE else after)(cases)


if __name__ == "__main__":
    asyncio.run(main())
