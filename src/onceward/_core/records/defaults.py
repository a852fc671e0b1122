"""Which places in a call's arguments may vary without making it another call.

A call lists them as paths, such as `note` or `order/lines/0/gift`, and its effect keeps the list:

- `path` has its default, so it is no part of the call's identity;
- `?path` is optional, so earlier code may have lacked it, but where both have it its value counts;
- `#path` is a `Decimal`, so its trailing zeros do not count.

A parameter that was passed the value of its default is listed in both of the first two ways.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, combinations, islice

from .notes import MISSING, edited
from .spelling import normal_argument, normal_decimal, respelt
from .types import Json

OPTIONAL = "?"
DECIMAL = "#"
MOST_VERSIONS = 32

_INDEX = re.compile(r"/\d+(?=/)")


class Defaults:
    """Reads one call's list."""

    def __init__(self, listed: Collection[str]) -> None:
        self.paths = [path for path in listed if not path.startswith((OPTIONAL, DECIMAL))]
        counted = [path[1:] for path in listed if path.startswith(OPTIONAL)]
        self.optional = dict.fromkeys((*self.paths, *counted))
        self.unpassed = {*self.paths} - {*counted}
        self.decimals = {path[1:] for path in listed if path.startswith(DECIMAL)}

    def normal(self, args: Json) -> Json:
        """Arguments with each value in its one spelling."""
        numbers = {f"/{path}": normal_decimal for path in self.decimals}
        return respelt(edited(args, numbers), normal_argument)


def without(tree: Json, paths: Iterable[str]) -> Json:
    """A copy that lacks these paths."""
    return edited(tree, {f"/{path}": lambda _: MISSING for path in paths})


def versions(tree: Json, paths: Iterable[str]) -> Iterator[Json]:
    """The tree as code that lacked some of these optional places had it, the likeliest first.

    A field is lacking from all the items of a list or from none, and new fields mostly come last.
    """
    grouped: dict[str, list[str]] = {}
    for path in paths:
        grouped.setdefault(_INDEX.sub("/*", path), []).append(path)
    fields = tuple(grouped)
    choices = chain(
        [(), fields],
        (fields[-count:] for count in range(1, min(len(fields), 5))),
        *(combinations(fields[::-1], count) for count in range(1, min(len(fields), 6))),
    )
    distinct = dict.fromkeys(map(frozenset, islice(choices, MOST_VERSIONS + 4)))
    for lacking in islice(distinct, MOST_VERSIONS):
        yield without(tree, (path for field in lacking for path in grouped[field]))
