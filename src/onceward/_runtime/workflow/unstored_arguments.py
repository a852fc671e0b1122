"""Arguments that are not stored, such as a client, for a commit or an abort that has paused."""

import asyncio
import functools
from typing import Any

from ..._core.workflow.outcome import Ending
from ..._core.workflow.state import Workflow
from ..._tasks import settle, within
from ..effect.effects import Effects
from ..effect.local_objects import lend
from ..ports import Code
from .run import Run

REMEMBERED = 1000  # blocks
LONGEST_REPLAY = 10.0


class UnstoredArguments:
    def __init__(self, effects: Effects, code: Code) -> None:
        self._effects = effects
        self._code = code
        self._blocks: dict[str, dict[str, Any]] = {}

    def keep(self, run: Run) -> None:
        """A block's turn cannot be played again, so the process remembers what it staged."""
        if run.is_block:
            lent = self._blocks.pop(run.id, {}) | run.staged_live
            if lent and not run.stream.state.finished and self._needed(run):
                self._blocks[run.id] = lent
                if len(self._blocks) > REMEMBERED:
                    del self._blocks[next(iter(self._blocks))]

    async def collect(self, run: Run) -> None:
        if run.is_block:
            lent = self._blocks.get(run.id, {})
        elif _has_paused(run.workflow) and self._needed(run):
            lent = await self._replay(run)
        else:
            return
        run.staged_live = lent | run.staged_live
        for slot, ask in run.stream.state.asks.items():
            if live := lent.get(slot):
                lend(run.key(ask.effect_id), ask.effect_id, live)

    def _needed(self, run: Run) -> bool:
        workflow = run.stream.state
        effects = (run.key(id).state.find(id) for id in workflow.effect_ids)
        contracts = [effect.contract for effect in effects if effect]
        contracts += [item.request.contract for item in workflow.staged.values()]
        tools = {c.tool for one in contracts for c in (one, one.confirm) if c}
        return any(map(self._effects.needs_caller, tools))

    async def _replay(self, run: Run) -> dict[str, Any]:
        """Plays the function with no claim, so that it can ask for nothing new."""
        workflow = run.stream.state
        if (code := self._code.workflows.get(workflow.name or "")) is None:
            return {}
        replay = Run(run.store, run.effects, run.stream, None)
        await replay.load()
        ended: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        replay.stop = functools.partial(settle, ended)
        cancel = code.start(replay, workflow.args, None, replay.stop)
        if not await within(LONGEST_REPLAY, ended) or ended.result().how == "waiting":
            cancel()
        lent = dict(replay.staged_live)
        replay.close()
        return lent


def _has_paused(workflow: Workflow) -> bool:
    """Whether there is work left that a run of its function would not ask for."""
    return workflow.phase != "open" or bool(workflow.parts.in_state("discarding"))
