"""Ends or holds the blocks whose engine has closed their workflow without running our code."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from ..._core.effect.contract import LONGEST
from ..._core.errors import Aborted, Held, Unavailable
from ..._core.workflow.state import Workflow
from ..worker import Worker
from ..workflow.undo import abort_from_outside
from .block import OWNER, Execution
from .ending import Failure, hold

log = logging.getLogger("onceward")

PACE = 0.05  # between two questions to the engine
PAGE = 100

# Says why the execution has closed, or None if it has not or is another engine's.
Fate = Callable[[Execution], Awaitable[Failure | None]]


async def look(worker: Worker, fate: Fate) -> None:
    """One round over the app's open blocks that have no deadline."""
    after, beyond = "", worker.lease.now().latest + LONGEST / 2
    while names := await worker.store.ledger.due_after(worker.app, beyond, after, PAGE):
        for name in names:
            if worker.dispatcher.stopping:
                return
            try:
                await _check(worker, name, fate)
            except (Held, Aborted, Unavailable):
                pass  # it has moved on meanwhile, or the next round comes back to it
            except Exception as error:
                log.warning("The engine could not be asked about %s: %r", name, error)
            await asyncio.sleep(PACE)
        after = names[-1]


async def _check(worker: Worker, name: str, fate: Fate) -> None:
    stream = worker.store.workflow(name)
    await worker.store.read([stream])
    seen = stream.state
    if seen.phase != "open" or not (owner := seen.steps.get(OWNER)):
        return
    home = owner.get("home")
    id = home["id"] if home else seen.id.removesuffix(f"~{owner['chain']}")
    execution = Execution(id, owner["chain"], owner["round"], home)
    if (failure := await fate(execution)) is None:
        return

    def is_unchanged(workflow: Workflow) -> bool:
        return workflow.phase == "open" and workflow.steps.get(OWNER) == owner

    def cause(workflow: Workflow) -> dict[str, str | None] | None:
        why = {"type": "Error", "message": failure.reason, "effect_id": None}
        return why if is_unchanged(workflow) else None

    await worker.store.read([stream])
    # A block that does not say where it runs is from a release that left this to a person.
    if home and not failure.mishap:
        await abort_from_outside(worker.store, stream, home["engine"], cause)
    elif is_unchanged(stream.state) and not stream.state.mishap:
        await hold(worker, execution, seen.id, failure)
