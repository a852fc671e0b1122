"""Prometheus metrics: counts of what this process writes, and gauges of the ledger."""

import threading
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from ..._core.effect.key import Key
from ..._core.errors import Misconfigured
from ..._core.records.plain import BUS
from ..._core.records.types import Record, Write
from ..._core.workflow.state import FINISHED, Workflow
from ..._extras import install_command
from ..._runtime.lease import Lease
from ..._runtime.stream import Draft
from .figures import Cache, Figures
from .health import Health

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector
except ImportError:
    raise Misconfigured(f"Metrics need an extra: {install_command('server')}") from None

MOST_NAMES = 500  # remote producers and MCP servers choose their tools' names
OTHER = "(other)"

_CALLS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COMMITS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_PILE = ("app", "tool", "topic")
_GAUGES = {
    "ready": ("1 while the worker can take work.", ("app",)),
    "holds": ("What waits for proof or for a person.", _PILE),
    "oldest_hold_seconds": ("The age of the oldest hold.", _PILE),
    "due": ("Work that is due, and that no worker has taken.", ("app",)),
    "oldest_due_seconds": ("For how long the first of it has been due.", ("app",)),
    "queued": ("Effects that wait for their turn at a tool.", ("app", "tool")),
    "paused": ("1 for each tool that is paused.", ("app", "tool")),
    "quarantine": ("1 while the ledger is in quarantine.", ()),
}

Gauges = dict[str, dict[tuple[str, ...], float]]


class Meter(Collector):
    """One for each registry, since apps that share one must share its families of metrics."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def family(kind: Any, name: str, words: str, *labels: str, **more: Any) -> Any:
            return kind(f"onceward_{name}", words, labels, registry=registry, **more)

        tool = ("app", "tool")
        self._attempts = family(Counter, "attempts", "Attempts, by what was seen.", *tool, "seen")
        self._lookups = family(Counter, "lookups", "Lookups, voids and verifies.", *tool, "seen")
        self._calls = family(Histogram, "call_seconds", "Attempts' times.", *tool, buckets=_CALLS)
        self._workflows = family(
            Counter, "workflows", "Workflows that have ended.", "app", "workflow", "ending"
        )
        self._commits = family(
            Histogram, "commit_seconds", "The time until a write is durable.", buckets=_COMMITS
        )
        self._names: set[tuple[str, str]] = set()
        self._overdue: set[tuple[str, int]] = set()  # attempts that were counted at their timeout
        self._watched: list[tuple[str, Callable[[], Health | None], Cache]] = []
        registry.register(self)

    def watch(self, app: str, health: Callable[[], Health | None]) -> None:
        self._watched.append((app, health, Cache()))

    def listener(self, lease: Lease) -> Callable[[Write, Draft], None]:
        def count(write: Write, draft: Draft) -> None:
            self._commits.observe(max(lease.now().earliest - write.at, 0))
            for part, state in zip(write.parts, draft.states.values(), strict=False):
                for record in part.records:
                    if isinstance(state, Key):
                        self._count_of_effect(record, state, write.epoch)
                    elif isinstance(state, Workflow) and record.kind in FINISHED:
                        name = self._bounded(state.app, state.name or "")
                        self._workflows.labels(*name, record.kind).inc()

        return count

    def _count_of_effect(self, record: Record, key: Key, epoch: int) -> None:
        kind, effect_id, body = record
        if kind not in ("observed", "looked", "verified") or "by" in body:
            return
        effect = key[effect_id]
        name = self._bounded(key.app, effect.contract.tool)
        if kind != "observed":
            self._lookups.labels(*name, body["seen"]).inc()
            return
        attempt, which = effect.attempts[body["attempt"] - 1], (effect_id, body["attempt"])
        if which not in self._overdue:
            self._attempts.labels(*name, body["seen"]).inc()
        if attempt.ended is None:
            self._overdue.add(which)
            return
        self._overdue.discard(which)
        if attempt.epoch == epoch:  # nobody knows how long a lost worker's call took
            self._calls.labels(*name).observe(max(attempt.ended - attempt.started, 0))

    def _bounded(self, app: str, name: str) -> tuple[str, str]:
        if len(self._names) < MOST_NAMES:
            self._names.add((app, name))
        return (app, name) if (app, name) in self._names else (OTHER, OTHER)

    def describe(self) -> Iterator[Metric]:
        return _families({})

    def collect(self) -> Iterator[Metric]:
        gauges: Gauges = {name: {} for name in _GAUGES}
        for app, find, cache in list(self._watched):
            health = find()
            ready = health is not None and not health.why_not_ready()
            gauges["ready"][app,] = ready
            if ready and health and health.worker and (figures := cache.get(health, health.worker)):
                for name, values in _gauges(figures, health.apps).items():
                    gauges[name] |= values
        return _families(gauges)


def _gauges(figures: Figures, apps: list[str] | None) -> Gauges:
    """The largest piles keep their names."""
    found: Gauges = {name: {} for name in _GAUGES}

    def tally(number: str, labels: tuple[str, ...], count: int) -> tuple[str, ...]:
        if labels not in found[number] and len(found[number]) >= MOST_NAMES:
            labels = (OTHER,) * len(labels)
        found[number][labels] = found[number].get(labels, 0) + count
        return labels

    def add(number: str, age: str, labels: tuple[str, ...], count: int, seconds: float) -> None:
        labels = tally(number, labels, count)
        found[age][labels] = max(found[age].get(labels, 0), seconds)

    for app, code, topic, count, seconds in figures.holds:
        tool = code.removeprefix("tool:") if code.startswith("tool:") else ""
        topic = topic or ("message" if app.startswith(BUS) else "effect" if tool else "other")
        add("holds", "oldest_hold_seconds", (app, tool, topic), count, seconds)
    for app, count, seconds in figures.due:
        add("due", "oldest_due_seconds", (app,), count, seconds)
    for app, tool, count in figures.queued:
        tally("queued", (app, tool), count)
    paused = [tool for tool in figures.brakes.paused if apps is None or tool[0] in apps]
    found["paused"] = dict.fromkeys(paused[:MOST_NAMES], 1)
    found["quarantine"] = {(): figures.brakes.quarantine is not None}
    return found


def _families(gauges: Gauges) -> Iterator[Metric]:
    for name, (words, labels) in _GAUGES.items():
        family = GaugeMetricFamily(f"onceward_{name}", words, labels=labels)
        for values, value in gauges.get(name, {}).items():
            family.add_metric(values, value)
        yield family


_meters: WeakKeyDictionary[CollectorRegistry, Meter] = WeakKeyDictionary()
_lock = threading.Lock()


def meter_of(registry: CollectorRegistry | None) -> Meter:
    registry = registry or REGISTRY
    with _lock:
        if registry not in _meters:
            _meters[registry] = Meter(registry)
        return _meters[registry]
