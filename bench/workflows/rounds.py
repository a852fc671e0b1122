"""Lets contenders take turns on one server, and adds up their rounds."""

import math
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import NamedTuple, Self

import psycopg

from bench.workflows.contender import Opener, Round, in_own_process
from onceward._ledger.embedded import Cluster

_LOGGED = """
SELECT sum(count) FILTER (WHERE "resource_manager/record_type" = 'Transaction/COMMIT')::bigint,
       sum(combined_size)::bigint
FROM pg_get_wal_stats(%s, pg_current_wal_flush_lsn(), per_record => true)"""


class Turn(NamedTuple):
    """A round, and what the server's write-ahead log gained during it."""

    round: Round
    commits: int
    bytes: int


@dataclass(frozen=True)
class Result:
    workflows: int
    per_second: float
    p50_ms: float
    p99_ms: float
    commits_each: float
    wal_bytes_each: float
    per_second_by_round: list[float]

    @classmethod
    def of(cls, turns: list[Turn]) -> Self:
        rounds = [turn.round for turn in turns]
        latencies = sorted(latency for round in rounds for latency in round.latencies)
        count = len(latencies)
        return cls(
            workflows=count,
            per_second=count / sum(round.seconds for round in rounds),
            p50_ms=1000 * latencies[math.ceil(0.50 * count) - 1],
            p99_ms=1000 * latencies[math.ceil(0.99 * count) - 1],
            commits_each=sum(turn.commits for turn in turns) / count,
            wal_bytes_each=sum(turn.bytes for turn in turns) / count,
            per_second_by_round=[round.rate for round in rounds],
        )

    @property
    def range(self) -> str:
        return f"{min(self.per_second_by_round):.0f}-{max(self.per_second_by_round):.0f}"


Results = dict[int, dict[str, Result]]  # by concurrency, then by contender


async def interleaved(
    cluster: Cluster, openers: Mapping[str, Opener], levels: Sequence[int], options: Namespace
) -> Results:
    """A contender that is alone runs in this process, where a profiler can see it."""
    names = list(openers)
    turns: dict[int, dict[str, list[Turn]]] = {n: {name: [] for name in names} for n in levels}
    async with AsyncExitStack() as stack:
        server = stack.enter_context(psycopg.connect(cluster.url(), autocommit=True))
        server.execute("CREATE EXTENSION IF NOT EXISTS pg_walinspect")
        contenders, done = {}, {}
        for name, opener in openers.items():
            opened = opener() if len(names) == 1 else in_own_process(opener)
            contenders[name] = await stack.enter_async_context(opened)
        # Uncounted: it fills pools, starts threads and prepares statements.
        for name, contender in contenders.items():
            done[name] = len((await contender.round(max(levels), options.seconds / 2)).latencies)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for concurrency, by_name in turns.items():
                for name in names:
                    [(start,)] = server.execute("SELECT pg_current_wal_flush_lsn()")
                    round = await contenders[name].round(concurrency, options.seconds)
                    [logged] = server.execute(_LOGGED, [start])
                    by_name[name].append(Turn(round, *logged))
                    done[name] += len(round.latencies)
            # A slow spell, such as a checkpoint, should not always fall on the same contender.
            names.append(names.pop(0))
        for name, contender in contenders.items():
            await contender.verify(done[name])
    return {
        concurrency: {name: Result.of(measured) for name, measured in by_name.items()}
        for concurrency, by_name in turns.items()
    }
