"""Which retries of a model or a client are sent again, although their write has taken effect.

`dedup` decides for one call. This puts each kind of retry to it, for a report to give beforehand.
"""

from typing import Literal, NamedTuple

from ..effect.contract import Contract
from ..effect.state import Effect
from . import dedup
from .dedup import Earlier, Nature

Kind = Literal["read", "key", "open-world", "closed-world", "harmless", "misfit"]

OTHER_TOOL = "other_tool"


class Retry(NamedTuple):
    when: str
    earlier: Earlier


def _retry(when: str, outcome: str | None, **facts: bool) -> Retry:
    effect = Effect("earlier", Contract("tool"), None, None, "caller", 0.0)
    effect.outcome = outcome
    return Retry(when, Earlier(effect, **({"recent": True} | facts)))


def _same(when: str, outcome: str | None = "confirmed", **facts: bool) -> Retry:
    return _retry(when, outcome, same=True, **facts)


def _reworded(when: str, outcome: str | None = "confirmed", **facts: bool) -> Retry:
    return _retry(f"reworded, {when}", outcome, alike=True, **facts)


RETRIES = {
    "unknown": _same("while the outcome is unknown", None),
    "error": _same("after an error", "uncertain"),
    "missed": _same("right after a missed success", missed=True),
    "missed_later": _same("later, after a missed success", missed=True, recent=False),
    "cut_off": _same("after a crash that cut off a success", recent=False, rerun=True),
    "success": _same("right after a success"),
    "overtaken": _same("after a success and another write", overtaken=True),
    "late": _same("after a success and its window", recent=False),
    "reworded_unknown": _reworded("while the outcome is unknown", None),
    "reworded_error": _reworded("after an error", "uncertain"),
    "reworded_missed": _reworded("after a missed success", missed=True),
    "reworded_success": _reworded("after a success"),
    "insisted": _reworded("again after being turned back", missed=True, told=True),
    OTHER_TOOL: _retry("through another tool or key", "confirmed"),
}


class Exposure(NamedTuple):
    """What is left open for one tool that a model or a client calls."""

    kind: Kind
    sent: tuple[str, ...]  # those of RETRIES that reach the tool again
    has_window: bool = True
    errs: bool = False  # an error can end a write as uncertain: neither held nor undone


READ = Exposure("read", tuple(RETRIES))
KEYED = Exposure("key", (OTHER_TOOL,))
MISFIT = Exposure("misfit", ())  # no call of it is sent


def keyless(nature: Nature, has_window: bool = True, errs: bool = True) -> Exposure:
    """With no window, a success that is not known to be missed makes no call a repeat."""

    def is_sent(old: Earlier) -> bool:
        old = old if has_window else old._replace(recent=False, rerun=False)
        return dedup.judge([old], nature).action == "go"

    world: Kind = "closed-world" if nature.closed_world else "open-world"
    sent = tuple(name for name, retry in RETRIES.items() if is_sent(retry.earlier))
    return Exposure("harmless" if nature.harmless else world, sent, has_window, errs)


def at_least(keyed: bool) -> Exposure:
    """What is open whatever a tool's hints and name turn out to say of it."""
    return KEYED if keyed else keyless(Nature())
