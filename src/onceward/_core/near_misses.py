"""Finds what a misspelt name was meant to be."""

import difflib
import re
from collections.abc import Iterable

from .records.identity import shorten

_LONGEST = 32  # that is compared letter by letter, which takes cubic time at worst


def near_miss(name: str, known: Iterable[str], likeness: float = 0.8) -> str | None:
    """Letter case and punctuation count for nothing."""
    given, plain = _plain(name), {_plain(other): other for other in known}
    if given in plain or len(given) > _LONGEST:
        return plain.get(given)
    short = [other for other in plain if len(other) <= _LONGEST]
    found = difflib.get_close_matches(given, short, 1, likeness)
    return plain[found[0]] if found else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append, if there is a near miss."""
    meant = near_miss(name, known, 0.6)
    return f" Did you mean {shorten(meant)!r}?" if meant else ""


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
