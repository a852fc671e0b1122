"""A gate in this process, in front of a server whose every request and act is on record."""

import asyncio
import contextlib
import functools
import inspect
from collections import defaultdict, deque

import pytest

import onceward as ow
from onceward._contracts.format import ToolContract
from onceward._contracts.pins import pin
from onceward._mcp.gateway.gate import Gate
from onceward._mcp.gateway.ports import Fronted, Incoming, Rules
from support.waiting import until


def result(text, error=False):
    return {"content": [{"type": "text", "text": str(text)}], "isError": error}


def text(reply):
    return "\n".join(block["text"] for block in reply["content"])


def state(reply):
    return reply.get("_meta", {}).get("onceward/state")


def effect_id(reply):
    return reply["_meta"]["onceward/effect"]


def is_replay(reply):
    return reply.get("_meta", {}).get("onceward/replay", False)


class Counter:
    """`faults[tool]` are used up one for each request: "lose", "err", a reply, or an Event."""

    def __init__(self):
        self.values = {}
        self.acts = []
        self.requests = []
        self.faults = defaultdict(deque)
        self.down = False
        self.running = self.most_running = 0
        self.listed = {}
        for name in ("put", "add", "mail", "get", "find"):
            takes = inspect.signature(getattr(self, name)).parameters
            schema = {"type": "object", "properties": {arg: {} for arg in takes}}
            hints = {"readOnlyHint": name in ("get", "find")}
            self.listed[name] = {"name": name, "inputSchema": schema, "annotations": hints}

    def put(self, name, value):
        self.values[name] = value
        return self._act("put", name, value)

    def add(self, name, amount):
        self.values[name] = self.values.get(name, 0) + amount
        return self._act("add", name, amount)

    def mail(self, to, ref=None, idempotency_key=None):
        return self._act("mail", to, *[ref] * bool(ref))

    def get(self, name):
        return self.values.get(name)

    def find(self, ref):
        return sum(act.endswith(ref) for act in self.acts)

    def _act(self, *words):
        self.acts.append(" ".join(map(str, words)))
        return f"act {len(self.acts)}"

    def change(self, tool, **fields):
        self.listed = self.listed | {tool: self.listed[tool] | fields}

    def stall(self, tool):
        """Its next request takes effect, and is answered once the event is set."""
        self.faults[tool].append(event := asyncio.Event())
        return event

    async def ready(self):
        if self.down:
            raise ow.NotSent("the server cannot be started")

    async def call(self, tool, arguments, meta):
        self.requests.append((tool, arguments, meta))
        fault = self.faults[tool].popleft() if self.faults[tool] else None
        if isinstance(fault, dict):
            return fault
        writes = tool not in ("get", "find")
        self.running += writes
        self.most_running = max(self.most_running, self.running)
        try:
            reply = result(getattr(self, tool)(**arguments))
            await (fault.wait() if isinstance(fault, asyncio.Event) else asyncio.sleep(0.001))
        finally:
            self.running -= writes
        if fault == "lose":
            raise ConnectionError("the connection broke")
        return result("the hook failed", error=True) if fault == "err" else reply


class Client:
    ask = None  # the person at it

    def __init__(self, gate, server, name):
        self.gate, self.server, self.name = gate, server, name
        self.cancels = []  # one for each call. Once that has returned, it crosses the reply.

    async def __call__(self, tool, client="editor", key=None, **arguments):
        meta = {} if key is None else {"onceward/key": key}
        send = functools.partial(self.server.call, tool)
        incoming = Incoming(
            client, tool, arguments, meta, send, ask=self.ask, on_cancel=self.cancels.append
        )
        return await self.gate.call(None if tool.startswith("onceward_") else self.name, incoming)

    async def begin(self):
        """The argument that puts a call in the new workflow, and the workflow's id."""
        id = (await self("onceward_begin"))["structuredContent"]["workflow"]
        return {"onceward_workflow": id}, id


@pytest.fixture
def counter():
    return Counter()


@pytest.fixture
async def front(ledger, counter):
    """Opens a gate with these contracts, each pinned to the tool as it is now."""
    clocks = []
    async with contextlib.AsyncExitStack() as stack:

        async def open(contracts=(), server=counter, name="counter", place="", program="", **rules):
            written = {
                tool: ToolContract.model_validate({"pin": pin(server.listed[tool]), **terms})
                for tool, terms in dict(contracts).items()
            }
            fronted = Fronted(server, name, place, written, program=program)
            gate = Gate([fronted], Rules(**rules), ledger.url)
            await stack.enter_async_context(gate)
            clocks.append(await gate._host.ask(lambda worker: asyncio.sleep(0, worker.lease.now)))
            await _past_the_start(clocks)
            return Client(gate, server, name)

        yield open


async def _past_the_start(clocks):
    """Waits until no gate can date a write before the last one's start.

    Each knows the time only to within a round trip. To a gate, a write from before its start may
    have been cut off with a gateway that died, so it turns the next call back once.
    """
    *others, last = clocks
    started = last().latest

    def is_past(now):
        return now.earliest - (now.latest - now.earliest) > started  # also after a new reading

    await until(lambda: all(is_past(clock()) for clock in others))


@pytest.fixture
async def operator(ledger):
    async with ow.App("mcp") as app:
        yield app
