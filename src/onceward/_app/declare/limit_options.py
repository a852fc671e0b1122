"""Reads a tool's `concurrency` and `rate`, and those for each of its tenants."""

import math
from collections.abc import Mapping
from typing import Any

from ..._core.effect.contract import seconds
from ..._core.effect.limits import MOST, PER_WORKER, Limits, Rate
from ..._core.errors import Invalid
from ..._core.records.identity import shorten


def limits_of(tool: str, options: Mapping[str, Any]) -> Limits:
    """A read leaves no hold, so it has no limit unless it declares one."""
    has_default = "concurrency" not in options and not options.get("read_only")
    return Limits(
        PER_WORKER if has_default else math.inf,
        _count(f"concurrency of {tool}", options.get("concurrency")),
        _rate(f"rate of {tool}", options.get("rate")),
        _count(f"tenant_concurrency of {tool}", options.get("tenant_concurrency")),
        _rate(f"tenant_rate of {tool}", options.get("tenant_rate")),
    )


def _count(what: str, value: Any) -> int | None:
    if value is None or (type(value) is int and 0 < value <= MOST):
        return value
    raise Invalid(f"{what} must be a whole number from 1 to {MOST:,}, not {shorten(repr(value))}.")


def _rate(what: str, value: Any) -> Rate | None:
    if value is None:
        return None
    calls, period = (value, 1.0)
    if isinstance(value, tuple | list) and len(value) == 2:
        calls, period = value[0], seconds(f"The period in the {what}", value[1])
    elif type(value) is float and 1e-9 < value <= MOST:
        calls = max(int(value), 1)
        period = calls / value
    if not (type(calls) is int and 0 < calls <= MOST and period > 0):
        raise Invalid(
            f"{what} must be calls a second, or up to {MOST:,} calls and their period, as in "
            f"(100, timedelta(minutes=1)), not {shorten(repr(value))}."
        )
    return Rate(calls, period)
