"""Refuses a setup in which a tool would have less protection than its owner has declared."""

import difflib
import functools
import logging
from collections.abc import Collection

from ..._core.errors import Invalid, Misconfigured

log = logging.getLogger("onceward")


def require_internals(package: str, thing: object, *names: str) -> None:
    """For what a framework does not promise to keep."""
    for name in names:
        if not hasattr(thing, name):
            raise Misconfigured(
                f"This version of {package} has no {type(thing).__name__}.{name}, without which "
                f"Onceward cannot protect its tools. Upgrade onceward, or install an earlier "
                f"{package}."
            )


@functools.lru_cache(maxsize=1024)
def warn_once(text: str) -> None:
    log.warning("%s", text)


def require_matched(unmatched: Collection[str], bare: Collection[str]) -> None:
    """A contract that matches no tool may be meant for any tool that is `bare` of one."""
    if not (unmatched and bare):
        return
    name, near = max(((n, tool) for n in unmatched for tool in sorted(bare)), key=_likeness)
    raise Invalid(
        f"The contract of {name!r} matches no tool of this agent, and {near!r} has none. If it is "
        "meant for that, rename it. If it is for a tool that this agent lacks at times, give "
        f"each of these a contract too, if only {{}}: {', '.join(sorted(bare))}. Nothing was sent."
    )


def _likeness(names: tuple[str, str]) -> float:
    contract, tool = (name.lower() for name in names)
    return tool.endswith(contract) + difflib.SequenceMatcher(None, contract, tool).ratio()
