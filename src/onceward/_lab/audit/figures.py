"""The statistics of section 5 of arXiv 2609.15397. Shares lie between 0 and 1."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ..._contracts.choice import choose
from ..._core.records.types import Json
from .exposure import exposure
from .hints import Hints
from .listing import Listing

OUTCOMES = ("reached", "failed", "timed_out", "refused", "pending")
KINDS = ("read", "harmless", "closed-world", "open-world")
TOP = 10


class Server(NamedTuple):
    name: str
    outcome: str
    why: str = ""
    tools: Sequence[tuple[str, Hints]] = ()

    @classmethod
    def reached(cls, name: str, listing: Listing) -> "Server":
        return cls(name, "reached", "", [(tool["name"], Hints.of(tool)) for tool in listing.tools])


def summary(servers: Sequence[Server]) -> dict[str, Json]:
    outcomes = Counter(server.outcome for server in servers)
    each = [Counter(hints.signature for _, hints in s.tools) for s in servers if s.tools]
    hinting = [own for own in each if any(signature.stated for signature in own)]
    several = [own for own in hinting if own.total() > 1]
    tools = [hints for server in servers for _, hints in server.tools]
    ranked = sorted(Counter(h.signature for h in tools).items(), key=lambda p: (-p[1], p[0]))
    present = [hints for hints in tools if hints.signature.destructive != "omitted"]
    applicable = [hints for hints in present if hints.read_only != "true"]
    kinds = Counter(_kind(*tool) for server in servers for tool in server.tools)

    def share(count: int) -> float | None:
        return _share(count, len(tools))

    return {
        "servers": len(servers),
        **{outcome: outcomes[outcome] for outcome in OUTCOMES},
        "empty": outcomes["reached"] - len(each),
        "tools": len(tools),
        "median_tools": _median([own.total() for own in each]),
        "any_hint": sum(hints.stated > 0 for hints in tools),
        "all_hints": sum(hints.stated == len(hints) for hints in tools),
        "no_hints": sum(hints.stated == 0 for hints in tools),
        "malformed": sum("malformed" in hints for hints in tools),
        "signatures": len(ranked),
        "top_signatures": [
            {"hints": signature.named, "tools": count, "share": share(count)}
            for signature, count in ranked[:TOP]
        ],
        "top_three_share": share(sum(count for _, count in ranked[:3])),
        "destructive_hint": {
            "present": share(len(present)),
            "applicable": share(len(applicable)),
            "true": share(sum(hints.destructive == "true" for hints in applicable)),
        },
        "median_dominant_share": _median([max(own.values()) / own.total() for own in hinting]),
        "differentiating_share": _share(sum(len(own) > 1 for own in several), len(several)),
        "kinds": {kind: kinds[kind] for kind in KINDS},
    }


def _kind(name: str, hints: Hints) -> str:
    """What the gateway takes it for if it has no contract."""
    stated = {
        hint: said == "true" for hint, said in hints.named.items() if said in ("true", "false")
    }
    return exposure(choose(name, {name: {"name": name, "annotations": stated}}, {})).kind


def _share(count: int, total: int) -> float | None:
    return count / total if total else None


def _median(values: Sequence[float]) -> float | None:
    return median(values) if values else None
