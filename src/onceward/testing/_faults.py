"""The app's code as a trial's workers see it: it names the steps, and one of them meets a fault."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from .._core.effect.contract import Contract
from .._core.effect.evidence import Reply
from .._core.workflow.outcome import Ending
from .._runtime.ports import Cancel, Code, Order, ToolCode, WorkflowCode
from ._fault_names import Fault
from ._horizon import Horizon

_LOST = Reply("unknown", "the trial lost its request or its reply")


class Mortal(Protocol):
    dead: bool

    def kill(self) -> None: ...


class Plot:
    """One fault at one step. A step is the first attempt at an effect or at an undo."""

    def __init__(self, fault: Fault | None, step: str | None, lease: float) -> None:
        self.horizon = Horizon(lease)
        self.steps: list[str] = []
        self.fired = False
        self.armed = False
        self.last_call = time.monotonic()
        self.lacked_caller = False  # a hook takes an argument that the ledger does not have
        self._fault = fault
        self._step = step
        self._counts: Counter[str] = Counter()

    def meet(self, contract: Contract, order: Order) -> Fault | None:
        self.last_call = time.monotonic()
        if contract.read_only:
            return None
        self.horizon.see(contract, order)
        if order.hook != "send" or order.attempt > 1 or not self.armed:
            return None
        self._counts[contract.tool] += 1
        count = self._counts[contract.tool]
        self.steps.append(contract.tool if count == 1 else f"{contract.tool}#{count}")
        if self.steps[-1] != self._step:
            return None
        self.fired = True
        return self._fault

    def around(self, code: Code, worker: Mortal) -> Code:
        return code._replace(
            tools={name: _Tool(tool, self, worker) for name, tool in code.tools.items()},
            workflows={name: _Workflow(flow, worker) for name, flow in code.workflows.items()},
        )


class _Tool:
    def __init__(self, code: ToolCode, plot: Plot, worker: Mortal) -> None:
        self._code = code
        self._plot = plot
        self._worker = worker

    @property
    def contract(self) -> Contract:
        return self._code.contract

    @property
    def undo_code(self) -> ToolCode | None:
        undo = self._code.undo_code
        return undo and _Tool(undo, self._plot, self._worker)

    def can(self, hook: str, live: Any) -> bool:
        able = self._code.can(hook, live)
        self._plot.lacked_caller |= not able
        return able

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        worker = self._worker
        fault = None if worker.dead else self._plot.meet(self.contract, order)
        if fault == "crash_before":
            worker.kill()
        if fault == "request_lost":
            done(_LOST, None)
        if fault == "request_lost" or worker.dead:
            return _nothing

        def ended(reply: Reply, value: Any) -> None:
            self._plot.horizon.allow(reply.retry_after)
            if fault == "crash_after":
                worker.kill()
            elif fault == "reply_lost":
                done(_LOST, None)
            elif not worker.dead:
                done(reply, value)

        guarded = order._replace(may_start=lambda: not worker.dead and order.may_start())
        return self._code.start(guarded._replace(shortcut=None), ended)  # or no reply could be lost


class _Workflow:
    def __init__(self, code: WorkflowCode, worker: Mortal) -> None:
        self._code = code
        self._worker = worker
        self.secret, self.version, self.needs_thread = code.secret, code.version, code.needs_thread

    def start(self, run: Any, args: Any, live: Any, done: Callable[[Ending], None]) -> Cancel:
        if self._worker.dead:
            return _nothing
        cancel = self._code.start(run, args, live, done)
        # Cancelling it would run its `finally` blocks, which a crash does not.
        return lambda: None if self._worker.dead else cancel()


def _nothing() -> None:
    pass
