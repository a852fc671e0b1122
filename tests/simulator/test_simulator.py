"""The runtime under virtual time, and the simulator's own soundness."""

import os
import random
import subprocess
import sys
import time

import pytest
from support.paths import TESTS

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
        assert seen(answer) == seen(getattr(self.model, name)(*args)), (name, args)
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


@pytest.mark.parametrize("seed", [20857, 27795])
def test_a_refusal_that_a_block_never_saw_is_grounds_for_its_undo(seed):
    assert simulate(seed).problems == []


def test_a_dispute_that_comes_just_after_a_wake_up_leaves_nothing_stuck():
    assert simulate(36774).problems == []
