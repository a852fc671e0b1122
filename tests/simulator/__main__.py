"""Runs schedules under virtual time. The exit status is 1 if one of them fails."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from functools import partial

from .isolation import promises, sharing, world
from .world import World, simulate

FAMILIES = {f.family: f for f in (World, world.World, promises.World, sharing.World)}


def main():
    parser = argparse.ArgumentParser(prog="make simulate ARGS=", description=__doc__)
    parser.add_argument(
        "--family",
        choices=FAMILIES,
        default=World.family,
        help="grid (the default): every fault at every step; isolation: workflows that stage, "
        "nest and contend; guarantees: the same, held to what `explain` says of them; "
        "sharing: rings of workflows that share each other's effects",
    )
    parser.add_argument("--schedules", type=int, default=1_000_000, help="default: a million")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="default: 0")
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="tell one schedule in full")
    options = parser.parse_args()
    play = partial(simulate, family=FAMILIES[options.family])
    if options.replay is not None:
        outcome = play(options.replay, tells=True)
        print(*outcome.story, outcome, sep="\n")
        return bool(outcome.problems)

    seeds, failed = range(options.first, options.first + options.schedules), 0
    struck, met = 0, Counter()
    began = time.monotonic()
    with multiprocessing.Pool(options.jobs) as pool:
        for done, outcome in enumerate(pool.imap(play, seeds, chunksize=100), 1):
            struck += outcome.struck
            met.update(outcome.met)
            if outcome.problems:
                failed += 1
                print(outcome, flush=True)
            if done % 10_000 == 0:
                print(f"{done:,} schedules, {failed} failed", file=sys.stderr)
    print(f"{len(seeds):,} schedules in {time.monotonic() - began:.0f} seconds: {failed} failed")
    print(f"In {struck:,} the aimed fault struck. The others never came to its step.")
    for name, count in sorted(met.items()):
        print(f"{count:>9,}  {name}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
