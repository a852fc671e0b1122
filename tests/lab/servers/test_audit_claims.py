"""What `onceward audit` says of retries, against the real gate. Acts are counted at the server."""

import asyncio
import contextlib
import functools
import json
from typing import NamedTuple

import pytest
from support.counter import Client, Counter
from support.in_process import report
from support.listers import saved
from support.street import cancel
from support.waiting import until

from onceward._contracts import choice, format
from onceward._contracts.format import ToolContract
from onceward._contracts.pins import pin
from onceward._core.dedup import doubts
from onceward._core.dedup.retry_report import RETRIES
from onceward._mcp.gateway.gate import Gate
from onceward._mcp.gateway.ports import Fronted, Rules

DAY, MOMENT = 86400, 0.01
KEY = {"key": ["order"]}
DEDUPES = {"id_argument": "ref", "dedupes_for": DAY}
FIND = {"arguments": {"ref": "id"}, "found": "reply.json > `0`", "absent": "reply.json == `0`"}
LOOKUP = {"id_argument": "ref", "settles_in": DAY, "lookup": {"tool": "find", **FIND}}
UNDO = {"undo": {"tool": "put", "arguments": {"name": "'undone'", "value": "`1`"}, **DEDUPES}}


class Kind(NamedTuple):
    a1: str
    contract: dict | None = None
    hints: dict | None = None
    name: str = "mail"


NO, HOLD, YES = "not excluded", "excluded by holding", "excluded"
KINDS = {
    "key": Kind(HOLD, KEY),
    "key-dedupes": Kind(YES, KEY | DEDUPES),
    "key-lookup": Kind(YES, KEY | LOOKUP),
    "key-closed": Kind(HOLD, KEY | {"replay_window": 0}, {"openWorldHint": False}),
    "open": Kind(NO),
    "open-no-window": Kind(NO, {"replay_window": 0}),
    "dedupes": Kind(NO, DEDUPES),
    "lookup": Kind(NO, LOOKUP),
    "closed": Kind(NO, hints={"openWorldHint": False}),
    "shipped": Kind(NO),
    "harmless-by-hint": Kind(NO, hints={"idempotentHint": True}),
    "harmless-by-name": Kind(NO, name="fetch_mail"),
    "harmless-no-window": Kind(NO, {"replay_window": 0}, {"idempotentHint": True}),
    "harmless-by-contract": Kind(YES, {"idempotent": True, "id_argument": "ref"}),
    "hint-overruled": Kind(NO, {"idempotent": False}, {"idempotentHint": True}),
    "false-read": Kind(YES, hints={"readOnlyHint": True}),
    "misfit": Kind(HOLD, {"key": ["absent"]}),
}

_audits = {}


class Post(Counter):
    """Whatever its hints say, each request sends a mail, unless it is of a kind that dedupes."""

    def __init__(self, label, kind):
        super().__init__()
        self.label, self.tool, self.mails = label, kind.name, []
        terms = kind.contract or {}
        self.dedupes = "dedupes_for" in terms or terms.get("idempotent")
        takes = {"type": "object", "properties": {"order": {}, "text": {}, "ref": {}, label: {}}}
        self.listed = {name: self.listed[name] for name in ("put", "find")}
        for name in (kind.name, "post"):
            self.listed[name] = {"name": name, "inputSchema": takes}
            setattr(self, name, self._mail)
        self.change(kind.name, annotations=kind.hints or {})
        self.written = {} if kind.contract is None else {kind.name: self.pinned(kind.name, terms)}

    def pinned(self, tool, terms):
        return {"pin": pin(self.listed[tool]), **terms}

    def _mail(self, order, text, ref=None):
        if not (self.dedupes and ref and ref in self.mails):
            self.mails.append(ref)
        return "mailed"

    def put(self, name, value, ref=None):
        return super().put(name, value)

    def find(self, ref):
        return self.mails.count(ref)

    def audited(self, folder):
        if (key := json.dumps([self.listed, self.written])) not in _audits:
            tools = saved(folder / "tools.json", list(self.listed.values()))
            mine = saved(folder / "mine.json", {"format": 1, "tools": self.written})
            found = report("audit", tools, "--contracts", mine, exits=int(self.label == "misfit"))
            _audits[key] = next(tool for tool in found["tools"] if tool["name"] == self.tool)
        return _audits[key]


def contracts(entries):
    return {name: ToolContract.model_validate(terms) for name, terms in entries.items()}


class Street:
    """One gate before all the servers. Each has a client of its own."""

    def __init__(self, url, servers, stack, **rules):
        self.url, self.servers, self.stack, self.rules = url, servers, stack, Rules(**rules)

    async def start(self):
        fronted = [Fronted(s, s.label, "", contracts(s.written)) for s in self.servers]
        self.gate = await self.stack.enter_async_context(Gate(fronted, self.rules, self.url))

    async def each(self, play):
        return await asyncio.gather(*(play(self, server) for server in self.servers))

    def call(self, server, tool, **arguments):
        return Client(self.gate, server, server.label)(tool, client=server.label, **arguments)

    def mail(self, server, text="hello", tool=None, **more):
        return self.call(server, tool or server.tool, order="7", text=text, **more)

    async def outlast_window(self):
        async def now(worker):
            return worker.store.lease.now()

        async def over():
            return (await self.gate._host.ask(now)).earliest > began.latest + MOMENT

        began = await self.gate._host.ask(now)
        await until(over)


async def succeed(street, server):
    await street.mail(server)


async def err(street, server):
    server.faults[server.tool].append("err")
    await street.mail(server)


async def lose(street, server):
    """Workers get no proof either, for as long as the test lasts."""
    for tool in (server.tool, "find"):
        server.faults[tool] += ["lose"] * 1000
    await street.mail(server)


async def give_up(street, server):
    answer = server.stall(server.tool)
    running = asyncio.create_task(street.mail(server))
    await until(lambda: server.mails or running.done())
    await cancel(running)
    status = await street.call(server, "onceward_status")
    answer.set()
    for effect in status["structuredContent"]["effects"]:

        async def confirmed(id=effect["effect_id"]):
            return (await street.gate._session.effect(id)).outcome

        await until(confirmed)


async def write_another(street, server):
    assert not (await street.call(server, "put", name="x", value=1))["isError"]


class Play(NamedTuple):
    first: object
    retries: tuple = ({},)
    overtaken: bool = False
    late: bool = False
    killed: bool = False


REWORDED = ({"text": "Hello!"},)
PLAYS = [
    ("unknown", Play(lose, ({}, {}), overtaken=True, late=True)),
    ("error", Play(err, ({}, {}))),
    ("error", Play(err, overtaken=True, late=True)),
    ("missed", Play(give_up)),
    ("missed_later", Play(give_up, late=True)),
    ("missed_later", Play(give_up, overtaken=True)),
    ("cut_off", Play(succeed, late=True, killed=True)),
    ("success", Play(succeed, ({}, {}))),
    ("overtaken", Play(succeed, overtaken=True)),
    ("late", Play(succeed, late=True)),
    ("reworded_unknown", Play(lose, REWORDED * 2)),
    ("reworded_error", Play(err, REWORDED)),
    ("reworded_missed", Play(give_up, REWORDED)),
    ("reworded_success", Play(succeed, REWORDED)),
    ("insisted", Play(give_up, REWORDED * 2)),
    ("insisted", Play(err, REWORDED * 2)),
    ("other_tool", Play(lose, ({"tool": "post"},))),
]


@pytest.fixture
def servers(monkeypatch):
    made = [Post(label, kind) for label, kind in KINDS.items()]
    (ours,) = (server for server in made if server.label == "shipped")
    shipped = contracts({tool: ours.pinned(tool, {}) for tool in ours.listed if tool != "find"})
    monkeypatch.setattr(choice, "shipped_contracts", lambda: [shipped])
    monkeypatch.setattr(format, "WAIT", 0.0)
    return made


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


def test_every_retry_and_every_kind_is_played(servers, tmp_path):
    found = {server.label: server.audited(tmp_path) for server in servers}

    assert {name for name, _ in PLAYS} == set(RETRIES)
    assert {tool["kind"] for tool in found.values()} == {
        *("read", "key", "open-world", "closed-world", "harmless", "misfit")
    }
    assert found["shipped"]["contract_source"] == "shipped"


def test_a1_is_excluded_only_where_no_retry_is_sent_or_the_assumption_is_named(servers, tmp_path):
    for server in servers:
        found = server.audited(tmp_path)
        a1, sent = found["anomalies"]["A1"], {n for n, it in found["retries_sent"].items() if it}
        grounds = {ground["name"] for ground in a1["rests_on"]}

        assert a1["verdict"] == KINDS[server.label].a1, server.label
        if a1["verdict"] == NO:
            assert sent - {"other_tool"}, server.label
        elif not grounds & {"idempotent", "read_only"}:
            assert sent == ({"other_tool"} if "key" in grounds else set()), server.label


@pytest.mark.parametrize(
    ("retry", "play", "restart"),
    [
        pytest.param(name, play, restart, id=f"{number}-{name}{'-restart' * restart}")
        for number, (name, play) in enumerate(PLAYS)
        for restart in (False, True)
        if restart or not play.killed
    ],
)
async def test_a_retry_acts_twice_exactly_where_the_report_says(
    ledger, servers, stack, tmp_path, monkeypatch, retry, play, restart
):
    street = Street(ledger.url, servers, stack, replay_window=MOMENT if play.late else DAY)
    await street.start()
    await street.each(play.first)
    assert [len(s.mails) for s in servers] == [int(s.label != "misfit") for s in servers]
    if play.overtaken:
        await street.each(write_another)
    if play.killed:  # once its receipts are in. Before that, more retries are turned back.
        monkeypatch.setattr(doubts, "closed", lambda *_: {})
    if play.late:
        await street.outlast_window()
    if restart:
        await street.gate.__aexit__()
        await street.start()

    for changes in play.retries:
        await street.each(functools.partial(Street.mail, **changes))

    said = {s.label for s in servers if s.audited(tmp_path)["retries_sent"][retry]}
    assert {server.label for server in servers if len(server.mails) > 1} == said


@pytest.mark.parametrize("ending", ["commit", "abort"])
@pytest.mark.parametrize("terms", [{}, KEY, {"replies": {"unknown": "reply.isError"}}], ids=str)
async def test_what_an_error_costs_a_workflow(ledger, stack, tmp_path, terms, ending):
    server = Post("shop", Kind(YES, DEDUPES | UNDO | terms))
    street = Street(ledger.url, [server], stack, workflows=True)
    await street.start()
    id = (await street.call(server, "onceward_begin"))["structuredContent"]["workflow"]
    server.faults["mail"].append("err")
    await street.mail(server, onceward_workflow=id)

    ended = await street.call(server, f"onceward_{ending}", workflow=id)

    anomalies = server.audited(tmp_path)["anomalies"]
    assert len(server.mails) == 1
    if ending == "commit":
        assert anomalies["A2"]["verdict"] == (HOLD if ended["isError"] else YES), ended
    else:
        assert anomalies["A4"]["verdict"] == (YES if "undone" in server.values else NO)
    assert anomalies["A4"]["verdict"] == (YES if terms else NO)
