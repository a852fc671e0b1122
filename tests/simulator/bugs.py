"""Faults to plant in the runtime's own source, to show that the simulator notices them."""

import contextlib
import inspect
import textwrap
from typing import NamedTuple

from onceward._core.effect import evidence, sharing, steps
from onceward._core.effect.key import Key
from onceward._core.effect.state import Effect
from onceward._core.records import identity
from onceward._runtime.effect.dispatch import Dispatcher
from onceward._runtime.store import Store
from onceward._runtime.workflow import finish, undo


class Bug(NamedTuple):
    shows_as: str
    edits: list  # each a function, some text in it, and what replaces that
    kind: str = ""  # with `fault`, where to look first, which only saves time
    fault: str = ""
    seed: int = 0  # the same for a family that has no grid


_NOT_AWAITED = (
    "self.ledger.append(write := draft.write(fenced, footing)); "
    "heads = [Head(p.after.log_id + len(p.records)) for p in write.parts]"
)
_AWAITED = "heads = await self.ledger.append(write := draft.write(fenced, footing))"
_UNDO_ANYTHING = (Effect._on_undoing, 'self.state != "confirmed" or spared or ', "")

BUGS = {
    "send again when a lease expires": Bug(
        "A1", [(evidence.lost, 'Reply("unknown"', 'Reply("not_sent"')], "black box", "killed"
    ),
    "trust an early absent": Bug(
        "A1", [(evidence._proves_absence, "return settled and", "return")], "lookup", "late commit"
    ),
    "trust an absent that comes after the retention": Bug(
        "A1",
        [(evidence._proves_absence, " and span.latest < forgotten_at(effect)", "")],
        "lookup, forgets",
        "outage",
    ),
    "skip the fence": Bug(
        "A1",
        [(Dispatcher._attempt, "return not self.stopping", "return True or not self.stopping")],
        "lookup",
        "frozen",
    ),
    "repeat after the key has expired": Bug(
        "A1",
        [
            (steps._repeat, " and max(at, now.latest) + contract.timeout < closes", ""),
            (steps._repeat, ", by=closes", ""),
        ],
        "dedupes briefly",
        "outage",
    ),
    "take a timeout for the end of a thread": Bug(
        "A1", [(Dispatcher._attempt, " if call.last else None", "")], "lookup", "slow thread"
    ),
    "commit although Held was swallowed": Bug(
        "A2",
        [
            (finish._decide, "if unmet and", "if False and"),
            (finish._ask_to_commit, '"committed" if done else "committing"', '"committed"'),
        ],
    ),
    "undo an effect that another workflow shares": Bug(
        "A2",
        [_UNDO_ANYTHING, (sharing.undo_if_abandoned, "effect.members or ", "")],
    ),
    "undo under unknown": Bug(
        "A3",
        [
            _UNDO_ANYTHING,
            (undo._take_back, "await resolved(run, ids)", "pass"),
            (undo._leave, "if not effect.at_rest:", "if False:"),
            (sharing.undo_if_abandoned, '== "confirmed"', 'in ("confirmed", "unknown")'),
        ],
    ),
    "keep quiet about residue": Bug(
        "A4", [(sharing.residue, "or effect.members", "or True")], fault="401"
    ),
    "let a refusal speak for an earlier attempt": Bug(
        "A4", [(Effect._conclude, " or self.doubts", "")]
    ),
    "undo while a stray attempt may land": Bug(
        "A1", [(steps.settled_at, "if not strays or", "if True or")], "idempotent", "late commit"
    ),
    "take half a batch for the whole": Bug(
        "wrong result",
        [(Effect._weigh, '== "confirmed"', 'in ("confirmed", "partial")')],
        "lookup",
        "batch half applied",
    ),
    "keep the id of a batch that a person removed": Bug(
        "spent id",
        [(Effect._on_decided, "self.barred = True", "pass")],
        "dedupes",
        "batch half applied",
    ),
    "repeat a call that was given up": Bug(
        "given up", [(steps._repeat, "not effect.revocable", "False")], "dedupes"
    ),
    "send before the intent is durable": Bug(
        "write first",
        [(Store._change, _AWAITED, _NOT_AWAITED)],
    ),
    "send a voided id again": Bug(
        "needless abort", [(identity.sent_id, "if round else", "if False else")], "void"
    ),
    "forget to wake a suspended workflow": Bug(
        "stuck", [(Key.woken, "if waiter not in self.waiters", "if False")], "black box"
    ),
}


@contextlib.contextmanager
def planted(bug):
    """Swaps the functions' code, so that it changes for all who have imported them."""
    sound = {function: function.__code__ for function, _, _ in bug.edits}
    sources = {function: textwrap.dedent(inspect.getsource(function)) for function in sound}
    for function, old, new in bug.edits:
        if sources[function].count(old) != 1:
            raise LookupError(f"{function.__qualname__} no longer has {old!r} once")
        sources[function] = sources[function].replace(old, new)
    try:
        for function, source in sources.items():
            defined = {}
            exec(source, function.__globals__, defined)
            function.__code__ = defined[function.__name__].__code__
        yield
    finally:
        for function, code in sound.items():
            function.__code__ = code


def assert_caught(bug, play, seeds):
    """Some schedule shows the bug, and is sound without it. Returns what the first one showed."""
    with planted(bug):
        outcomes = map(play, seeds)
        caught = next((o for o in outcomes if any(bug.shows_as in p for p in o.problems)), None)

    assert caught, f"no schedule shows {bug.shows_as}"
    assert f"--replay {caught.seed}" in str(caught)
    assert play(caught.seed).problems == []
    return caught
