"""The runtime under virtual time, and the simulator's own soundness."""

import itertools
import os
import random
import subprocess
import sys
import time

import pytest
from support.paths import TESTS

from onceward._core.effect.limits import QUEUED, Limits, PermitRequest, Rate
from onceward._core.records.types import Head, Part, Record, Row, Write
from onceward._ledger.postgres import Postgres
from simulator.bugs import BUGS
from simulator.database import Database
from simulator.plan import GRID, plan
from simulator.planting import assert_caught
from simulator.world import World, simulate

VARIED = range(len(GRID), len(GRID) + 500)
SHARES = 4


@pytest.mark.parametrize("share", range(SHARES))
def test_every_contract_meets_every_fault_at_every_step(share):
    outcomes = [simulate(seed) for seed in range(share, len(GRID), SHARES)]

    assert [str(outcome) for outcome in outcomes if outcome.problems] == []
    assert [GRID[outcome.seed] for outcome in outcomes if not outcome.struck] == []


@pytest.mark.parametrize("share", range(SHARES))
def test_several_workflows_meet_several_faults(share):
    assert [str(o) for o in map(simulate, VARIED[share::SHARES]) if o.problems] == []


def test_two_workflows_that_come_to_share_each_others_effects_both_commit():
    class Retimed(World):
        """One plan, whose workflows meet in that way under some timings."""

        make_plan = staticmethod(lambda *_: plan(55391, random.Random(55391)))

    outcomes = [simulate(seed, family=Retimed) for seed in range(150)]

    assert [outcome.problems for outcome in outcomes if outcome.problems] == []
    assert any("mutual sharing: all committed" in outcome.met for outcome in outcomes)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]

    def is_likely(seed):
        _, (fault, _), kind = GRID[seed % len(GRID)]
        return bug.kind in ("", kind) and bug.fault in ("", fault)

    aimed = range(len(GRID)) if bug.kind or bug.fault else ()
    seeds = filter(is_likely, [*aimed, *range(len(GRID), 3 * len(GRID))])

    assert_caught(bug, simulate, seeds)


def test_a_seed_replays_alike_in_another_process():
    seed = VARIED[7]

    told = subprocess.check_output(
        [sys.executable, "-m", "simulator", "--replay", str(seed)],
        cwd=TESTS,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )

    story = simulate(seed, tells=True).story
    assert len(story) > 10
    assert told.splitlines()[:-1] == story


class Both:
    """Puts each question to PostgreSQL and to its model. Times are hours from now, either way."""

    def __init__(self, real, chance):
        self.real, self.model, self.chance = real, Database(time.time), chance
        self.epochs, self.answers = [], set()
        self.streams = [f"{kind}:{n}" for kind in ("workflow", "effect") for n in range(3)]
        self.heads = {stream: [Head()] for stream in self.streams}

    def _time(self):
        return self.chance.choice([None, time.time() - 3600, time.time() + 3600])

    async def _ask(self, name, *args, seen=lambda answer: answer):
        answer = await getattr(self.real, name)(*args)
        assert seen(answer) == seen(getattr(self.model, name)(*args)), f"{name}{args}"
        self.answers.add((name, answer if isinstance(answer, str) else bool(answer)))
        return answer

    async def renew(self):
        epoch = self.chance.choice([None, *self.epochs[-3:]])
        seconds = self.chance.choice([3600, 3600, -3600])
        granted = await self._ask("renew", epoch, seconds, seen=lambda g: g and g[0])
        self.epochs += [granted[0]] if epoch is None else []

    async def append(self):
        pick, epoch = self.chance.choice, self.chance.choice(self.epochs[-3:])
        streams, parts = self.chance.sample(self.streams, pick([1, 2])), []
        for stream in streams:
            row = Row("shop", None, pick("ab"), "", pick([None, epoch]), self._time(), self._time())
            records = [Record("step", "", {"n": n}) for n in range(pick([0, 1, 1, 2]))]
            after = pick([*self.heads[stream][-2:], self.heads[stream][-1]])
            parts.append(Part(stream, after, records, row))
        # PostgreSQL gives either reason for a write that has both.
        stale = any(part.after != self.heads[part.stream][-1] for part in parts)
        wakes = self.chance.sample(self.streams, pick([0, 1]))
        write = Write(parts, wakes, time.time(), epoch, not stale and pick([True, False]))
        heads = await self._ask(
            "append", write, seen=lambda h: h if isinstance(h, str) else [x.log_id for x in h]
        )
        for part, head in zip(parts, [] if isinstance(heads, str) else heads, strict=False):
            self.heads[part.stream] += [head] if part.records else []

    async def read(self):
        heads = {stream: self.chance.choice(heads) for stream, heads in self.heads.items()}
        await self._ask(
            "read",
            heads,
            seen=lambda tails: {s: [f.record for f in t.facts] for s, t in tails.items()},
        )

    async def before_last(self):
        stream, last = self.chance.choice(self.streams), self.chance.choice([1, 2, 257])
        await self._ask("before_last", stream, last, seen=lambda head: head.log_id)

    async def named(self):
        await self._ask("named", self.chance.choice(["effect:", "workflow:1", "series:"]), seen=set)

    async def expiry(self):
        await self._ask("expiry", self.chance.choice(self.epochs), seen=lambda at: at is None)

    async def end_lease(self):
        await self._ask("end_lease", self.chance.choice(self.epochs))

    async def sweep(self):
        await self._ask(
            "sweep", "shop", self.chance.sample(["a", "b", "loss"], 2), 3600, 9, seen=set
        )

    async def postpone(self):
        await self._ask("postpone", self.chance.choice(self.streams), self._time(), None)

    async def revisit(self):
        await self._ask("revisit", "shop", ["a"])

    async def held(self):
        await self._ask("held", "shop", seen=lambda rows: {row[0] for row in rows})


async def test_the_simulated_database_answers_as_postgresql_does(ledger):
    real = Postgres(ledger.url, ledger.key_file, "shop", 10)
    await real.open()
    both = Both(real, random.Random(1))
    others = (both.renew, both.read, both.expiry, both.end_lease, both.postpone, both.revisit)
    others += (both.before_last, both.named)
    try:
        await both.renew()
        await both.held()
        for _ in range(500):
            await both.chance.choice([*others, *[both.append, both.sweep, both.held] * 2])()
    finally:
        await real.close()

    assert both.answers >= {("append", verdict) for verdict in (True, "conflict", "fenced")}
    for name in ("renew", "expiry", "sweep", "held", "named"):
        assert both.answers >= {(name, True), (name, False)}


class WithLimits(Both):
    """The same for permits and queues. Times are multiples of ten minutes from now."""

    TOOLS, TENANTS, STEP = ("mail", "text"), ("", "a", "B", "b"), 600

    def __init__(self, real, chance):
        super().__init__(real, chance)
        self.heads = {f"{kind}:{n}": Head() for kind in ("workflow", "effect") for n in range(24)}
        self.numbers, self.permits = itertools.count(1), {tool: [] for tool in self.TOOLS}

    def _around(self):
        return time.time() + self.STEP * self.chance.choice([-12, -4, -1, 1, 2])

    def _row(self, stream):
        pick, number = self.chance.choice, int(stream.partition(":")[2])
        if stream.startswith("workflow"):
            head = ("book", "book@a", "book@B", "ship")[number % 4]
            due = pick([None, self._around(), self._around()])
            return Row("shop", head, f"workflow:{head[:4]}", "open", None, due)
        topic = pick([None, *[QUEUED + pick(self.TENANTS)] * 4])
        due = pick([None, None, None, self._around()])
        return Row("shop", None, f"tool:{self.TOOLS[number % 2]}", "", None, due, topic=topic)

    async def append(self):
        for stream in self.chance.sample(list(self.heads), 3):
            part = Part(stream, self.heads[stream], [Record("step", "", {})], self._row(stream))
            write = Write([part], [], time.time(), self.epochs[-1], False)
            (self.heads[stream],) = await self._ask("append", write, seen=lambda h: h[0].log_id)

    async def permit(self):
        pick, below = self.chance.choice, next(self.numbers)
        epoch, tool = pick(self.epochs[-3:]), pick(self.TOOLS)
        rates = [None, Rate(2, 3 * self.STEP), Rate(5, 9 * self.STEP)]
        limits = Limits(64, pick([None, 3, 6]), pick(rates), pick([None, 1, 2]), pick(rates))
        kept = [number for _, number in self.permits[tool] if self.chance.random() < 0.8]
        news = [
            (*permit, pick([True, False, False]), pick([None, self._around() - 2 * self.STEP]))
            for permit in self.permits[tool][-8:]
            if self.chance.random() < 0.3
        ]
        wanted = [(next(self.numbers), pick(self.TENANTS[:2])) for _ in range(pick([0, 2, 5]))]
        terms = "shop", tool, limits, self.STEP * pick([1, 12]), epoch, below, kept, news, wanted
        granted, pause = await self._ask(
            "permit", PermitRequest(*terms), seen=lambda a: (a[0], round(a[1] / self.STEP))
        )
        self.permits[tool] += [(epoch, number) for number in granted]
        self.answers |= {("granted", bool(granted)), ("pause", bool(pause))}

    async def cool(self):
        whose = self.chance.choice(self.TOOLS), self.chance.choice(self.TENANTS)
        await self._ask("cool", "shop", *whose, round(self._around()))

    async def backlog(self):
        tools = self.chance.sample(self.TOOLS, self.chance.choice([1, 2]))
        answer = await self._ask("backlog", "shop", tools, seen=lambda a: [*map(sorted, a)])
        self.answers |= {("cooling", bool(answer[0])), ("queued", bool(answer[1]))}

    async def dequeue(self):
        pick = self.chance.choice
        last, served = pick([None, None, *self.TENANTS]), self.chance.sample(self.TENANTS, 1)
        await self._ask("dequeue", "shop", pick(self.TOOLS), last, served, 3600, pick([1, 2, 7]))

    async def sweep_fairly(self):
        pick = self.chance.choice
        codes = self.chance.sample(["workflow:book", "workflow:ship"], pick([1, 2]))
        terms = codes, pick(["", "", "book", "book@B", "ship"]), 3600, pick([1, 2, 7])
        await self._ask(
            "sweep_fairly", "shop", *terms, seen=lambda rows: (set(rows), [s for _, s in rows])
        )


async def test_the_simulated_database_keeps_limits_as_postgresql_does(ledger):
    real = Postgres(ledger.url, ledger.key_file, "shop", 10)
    await real.open()
    both = WithLimits(real, random.Random(1))
    others = (both.renew, both.end_lease, both.expiry, both.cool, both.backlog, both.sweep_fairly)
    try:
        await both.renew()
        await both.backlog()
        for _ in range(700):
            await both.chance.choice([*others, both.dequeue, both.append, *[both.permit] * 4])()
    finally:
        await real.close()

    for name in ("granted", "pause", "cooling", "queued", "dequeue", "sweep_fairly"):
        assert both.answers >= {(name, True), (name, False)}


@pytest.mark.parametrize("seed", [20857, 27795])
def test_a_refusal_that_a_block_never_saw_is_grounds_for_its_undo(seed):
    assert simulate(seed).problems == []


def test_a_dispute_that_comes_just_after_a_wake_up_leaves_nothing_stuck():
    assert simulate(36774).problems == []
