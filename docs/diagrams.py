"""Draws the state diagrams in architecture.md from the code. `make diagrams` runs it.

A workflow's rules are a table. Those of an effect and a message are functions, so these are called
with each event in each state that is reached.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from onceward._core.effect import evidence, steps
from onceward._core.effect.contract import Contract
from onceward._core.effect.evidence import Reply
from onceward._core.effect.key import Key
from onceward._core.errors import Conflict
from onceward._core.messaging.message import Message
from onceward._core.records.types import Fact, Impossible, Now, Record
from onceward._core.workflow.state import TRANSITIONS

PAGE = Path(__file__).with_name("architecture.md")

S = TypeVar("S", Key, Message)
Arrow = tuple[str, str, str]  # from, to, and the cause
Event = tuple[str, Record]

EFFECT = "e-1"
PAUSE = 10  # seconds between events: longer than `settles_in`, and far within `dedupes_for`
CONTRACTS = {
    "nothing": Contract("tool"),
    "`dedupes_for`": Contract("tool", dedupes_for=86400),
    "`idempotent`": Contract("tool", idempotent=True),
    "a lookup": Contract("tool", lookup=True),
    "a lookup and `settles_in`": Contract("tool", lookup=True, settles_in=1),
    "a void": Contract("tool", void=True),
}
REPLIES = {"confirmed": "result", "refused": "Refused", "not_sent": "NotSent", "unknown": "silence"}
ACTIONS = {
    "send": "sends it again",
    "lookup": "runs the lookup",
    "void": "runs the void",
    "hold": "holds it",
}

ADDRESS = {"producer": "shop", "destination": "billing", "key": "7", "payload": None}
MESSAGE_EVENTS = [
    ("sent", Record("sent", "", ADDRESS)),
    ("failed", Record("failed", "", {"retry_at": 1, "note": ""})),
    ("last failure", Record("failed", "", {"retry_at": None, "note": ""})),
    ("done", Record("done", "", {})),
    ("done with a receipt", Record("done", "", {"receipt": {}})),
    ("retried", Record("retried", "", {"by": "operator"})),
    ("discarded", Record("discarded", "", {"by": "operator"})),
]


def mermaid(arrows: Iterable[Arrow]) -> str:
    causes: dict[tuple[str, str], list[str]] = {}
    for start, end, cause in dict.fromkeys(arrows):
        if start != end:
            causes.setdefault(("[*]" if start == "new" else start, end), []).append(cause)
    lines = (f"    {start} --> {end}: {', '.join(why)}\n" for (start, end), why in causes.items())
    return f"```mermaid\nstateDiagram-v2\n{''.join(lines)}```"


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def after(state: S, record: Record, at: float) -> S:
    changed = state.copy()
    changed.apply(Fact(record, at, 1))
    return changed


def walk(
    first: S, name: Callable[[S], str], events: Callable[[S, float], Iterable[Event]], depth: int
) -> Iterator[Arrow]:
    """Every change that up to `depth` events make, nearest first."""
    reached = [first]
    for at in range(PAUSE, PAUSE * depth + 1, PAUSE):
        states, reached = reached, []
        for state in states:
            for cause, record in events(state, at):
                with suppress(Impossible):
                    reached.append(after(state, record, at))
                    yield name(state), name(reached[-1]), cause


def in_flight(contract: Contract) -> Key:
    body = {"app": "shop", "contract": contract.stored, "key": "7", "args": {}, "by": "book:7"}
    return after(Key(), Record("intent", EFFECT, body | {"until": PAUSE}), 0)


def next_action(key: Key, at: float) -> str | None:
    step = steps.next_step(key, key[EFFECT], Now(at, at))
    return step.action if step else None


def answer(key: Key, hook: str, seen: str, at: float) -> Record:
    record = evidence.looked(key[EFFECT], key[EFFECT], hook, Reply(seen), Now(at, at))
    if record is None:
        raise Impossible(f"a {hook} was due, and its answer does not count")
    return record


def effect_events(key: Key, at: float) -> Iterator[Event]:
    effect, action = key[EFFECT], next_action(key, at)
    if effect.state == "sending":
        for seen, cause in REPLIES.items():
            yield cause, evidence.observed(effect, len(effect.attempts), Reply(seen), at)
        return
    if action == "send":
        cause = "safe repeat" if effect.doubts else "next attempt"
        yield cause, Record("attempt", EFFECT, {"until": at + PAUSE})
    elif action in ("lookup", "void"):
        yield "found", answer(key, action, "confirmed", at)
        yield "proved absent", answer(key, action, "absent", at)
    if effect.attempts[0].seen == "unknown" and effect.state != "disputed":
        yield "late result", evidence.observed(effect, 1, Reply("confirmed"), PAUSE)
    for happened in (True, False):
        with suppress(Conflict):
            yield "a person", evidence.decided(effect, happened, [], "operator", Now(at, at))


def effect() -> str:
    arrows = [("new", "sending", "intent")]
    for contract in CONTRACTS.values():
        arrows += walk(in_flight(contract), lambda key: key[EFFECT].state, effect_events, 4)
    # A person can end a dispute in most states, and those arrows would hide the rest.
    return mermaid(arrow for arrow in arrows if arrow[0] != "disputed")


def lost_reply() -> str:
    rows = []
    for declared, contract in CONTRACTS.items():
        key = in_flight(contract)
        key = after(key, evidence.observed(key[EFFECT], 1, Reply("unknown"), PAUSE), PAUSE)
        first, second = next_action(key, 2 * PAUSE), None
        if first in ("lookup", "void"):
            key = after(key, answer(key, first, "absent", 2 * PAUSE), 2 * PAUSE)
            second = next_action(key, 3 * PAUSE)
        rows.append([declared, *(ACTIONS[action] if action else "" for action in (first, second))])
    return table(["The tool declares", "A worker", "If that finds nothing, it later"], rows)


def workflow() -> str:
    arrows = [(a, b, kind) for a, moves in TRANSITIONS.items() for kind, b in moves.items()]
    rows = []
    for phase in TRANSITIONS:
        if kinds := sorted(f"`{kind}`" for start, end, kind in arrows if start == end == phase):
            rows.append([f"`{phase}`", ", ".join(kinds)])
    return f"{mermaid(arrows)}\n\n{table(['State', 'Records that leave it as it is'], rows)}"


def message() -> str:
    return mermaid(walk(Message(), lambda state: state.state, lambda *_: MESSAGE_EVENTS, 3))


def redrawn(page: str) -> str:
    for draw in (effect, lost_reply, workflow, message):
        start, end = f"<!-- generated: {draw.__name__} -->", "<!-- end -->"
        page, found = re.subn(f"{start}.*?{end}", f"{start}\n{draw()}\n{end}", page, flags=re.S)
        if found != 1:
            raise ValueError(f"{PAGE.name} must have {start} once, and {end} after it.")
    return page


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
