"""The families of schedules, and each one's share of a run that plays them all."""

from . import batches, world
from .isolation import promises, sharing
from .isolation import world as isolation
from .mishaps import world as mishaps
from .repeats import world as repeats
from .waits import world as waits

SHARES = {world: 81, batches: 1, repeats: 4, isolation: 3, promises: 3, sharing: 1, mishaps: 5}
SHARES |= {waits: 2}
FAMILIES = {module.World.family: module.World for module in SHARES}


def seeds_by_family(numbers):
    """The seeds that a range of such a run stands for. Ranges that meet leave none out."""
    lot, start, seeds = sum(SHARES.values()), 0, {}
    for module, share in SHARES.items():
        places = (divmod(number, lot) for number in (numbers.start, numbers.stop))
        ends = [lots * share + min(max(rest - start, 0), share) for lots, rest in places]
        seeds[module.World.family] = range(*ends)
        start += share
    return seeds
