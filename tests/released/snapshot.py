"""A surface as text, and which of its changes are breaks.

A surface maps each name to its traits. A name's parent is the name without its last word, so
`onceward.App.resolve by` is a parameter of `onceward.App.resolve`.
"""

from typing import NamedTuple

Surface = dict[str, list[str]]

REQUIRED = "required"  # the one trait that may be lost, and may not be gained
_IS, _AND = "  ::  ", " | "


class Changes(NamedTuple):
    breaks: list[str]
    additions: list[str]


def written(surface: Surface) -> str:
    lines = (name + (_IS + _AND.join(traits) if traits else "") for name, traits in surface.items())
    return "".join(f"{line}\n" for line in sorted(lines, key=lambda line: line.split(_IS)[0]))


def read(text: str) -> Surface:
    lines = (line.partition(_IS) for line in text.splitlines())
    return {name: traits.split(_AND) if traits else [] for name, _, traits in lines}


def compare(released: Surface, now: Surface) -> Changes:
    breaks = [f"{name} is gone" for name in released if name not in now]
    additions = []
    for name, traits in now.items():
        if name not in released:
            if REQUIRED in traits and name.rpartition(" ")[0] in released:
                breaks.append(f"{name} is new, and required")
            else:
                additions.append(f"{name} is new")
            continue
        for lost in (trait for trait in released[name] if trait not in traits):
            (additions if lost == REQUIRED else breaks).append(f"{name} is no longer: {lost}")
        for gained in (trait for trait in traits if trait not in released[name]):
            (breaks if gained == REQUIRED else additions).append(f"{name} is now: {gained}")
    return Changes(breaks, additions)
