"""Runs schedules under virtual time. The exit status is 1 if one of them fails."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from functools import partial

from .families import FAMILIES, seeds_by_family
from .world import simulate


def main():
    parser = argparse.ArgumentParser(prog="make simulate ARGS=", description=__doc__)
    parser.add_argument(
        "--family",
        choices=FAMILIES,
        help="grid: every fault at every step; batches: the same, at half-applied batches that a "
        "hook completes; isolation: workflows that stage, nest and contend; "
        "guarantees: the same, held to what `explain` says of them; sharing: rings of workflows "
        "that share each other's effects; mishaps: deploys, bugs, failing steps and careless "
        "operators; repeats: models and clients that call again, behind the gateway or an adapter; "
        "waits: timers, signals, schedules, versions and limits "
        "(default: all of them, mostly grid; with --replay, grid)",
    )
    parser.add_argument("--schedules", type=int, default=1_000_000, help="default: a million")
    parser.add_argument(
        "--first",
        type=int,
        default=0,
        metavar="NUMBER",
        help="how many schedules to skip, which in one family is the first seed (default: 0)",
    )
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="tell one schedule in full")
    options = parser.parse_args()
    if options.replay is not None:
        outcome = simulate(options.replay, True, FAMILIES[options.family or "grid"])
        print(*outcome.story, outcome, sep="\n")
        return bool(outcome.problems)

    numbers = range(options.first, options.first + options.schedules)
    work = {options.family: numbers} if options.family else seeds_by_family(numbers)
    with multiprocessing.Pool(options.jobs) as pool:
        failed = sum(_play(pool, family, seeds) for family, seeds in work.items() if seeds)
    if not options.family:
        print(f"In all, {len(numbers):,} schedules: {failed} failed")
    return bool(failed)


def _play(pool, family, seeds):
    """Prints what the schedules met, and gives how many failed."""
    failed, struck, met, tally = 0, 0, Counter(), Counter()
    began, play = time.monotonic(), partial(simulate, family=FAMILIES[family])
    for done, outcome in enumerate(pool.imap(play, seeds, chunksize=100), 1):
        struck += outcome.struck
        met.update(outcome.met)
        tally.update(outcome.tally)
        if outcome.problems:
            failed += 1
            print(outcome, flush=True)
        if done % 10_000 == 0:
            print(f"{family}: {done:,} schedules, {failed} failed", file=sys.stderr)
    took = f"{time.monotonic() - began:.0f} seconds"
    print(f"{family}: {len(seeds):,} schedules from seed {seeds[0]} in {took}: {failed} failed")
    print(f"In {struck:,} the aimed fault struck. The others never came to its step.")
    for name, count in sorted(met.items()):
        print(f"{count:>9,}  {name}")
    for (group, name), count in sorted(tally.items()):
        if name != "all":
            whole = tally[group, "all"]
            print(f"{group}: {count:,} of {whole:,} writes ({count / whole:.1%}) {name}")
    sys.stdout.flush()
    return failed


if __name__ == "__main__":
    sys.exit(main())
