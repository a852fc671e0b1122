"""Runs a scenario once for each fault at each of its steps."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from .._app.app import App
from .._app.declare.tool_types import Duration
from .._app.execute.executors import _serve
from .._app.execute.mailbox import Mailbox
from .._app.inbox import is_function_of
from .._app.scope import InWorkflow, scope
from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.safety.holds import Hold
from ._fault_names import CLEAN, FAULTS, Fault, name_of, named
from ._faults import Plot
from ._guard import RIG_THREADS, diverting, guarding, guards
from ._ledger import Ledger, environment
from ._trial import Trial, no_effects

if TYPE_CHECKING:
    from ._course import Setting
    from ._database import Database, Server

Action = Callable[[], object]
Check = Callable[[Trial], object]
Approver = Callable[[Hold], object]
Signaller = Callable[[str, str], object]
Replier = Callable[[str, Any], object]

_NOT_OPEN = "This rig is not open. Use it inside `with Rig() as rig:`."


class Rig:
    """A private PostgreSQL and key for trials, from `with Rig() as rig:` to the end of the block.

    Under pytest, the fixture `onceward_rig` is one that the whole session shares. If the test
    process gets SIGKILL, its PostgreSQL keeps running.

    The rig keeps trials away from your real ledger. A call that it refuses raises `Invalid`.

    - During a run, calls to the tested app go to the trial's ledger, from any thread. A worker that
      the app already had running is left as it is. A call to any other app is refused, and fails
      the trial even if the error is caught. `run` itself is refused inside a workflow or a block.
    - Afterwards, a call with a trial's context is cancelled, or refused if it is to another app.
      Calls from the rig's event loop or its default executor are refused. So is a call to the
      tested app from a thread born during the run, unless that app is open in `with app:`.

    These still reach the real ledger: a subprocess; and, once the run is over, work with no trial's
    context on a thread from before or after the run, or a leftover thread that calls another app,
    or the tested app while it is open.
    """

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._parts: tuple[Database, Mailbox] | None = None
        self._server: Server | None = None
        self._in_use = threading.Lock()

    def __enter__(self) -> Self:
        # Imported late, since every run of pytest imports this package.
        from ._database import Database, temporary

        if self._parts:
            raise Invalid("This rig is already open.")
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(temporary())
            database = Database(*stack.enter_context(server.site()))
            self._server, self._parts = server, (database, stack.enter_context(_loop()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._server = self._parts = None
        self._stack.close()

    @contextlib.contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """A new ledger for real workers, on which time can be skipped. It lasts for the block.

        Meanwhile every app of this process uses it, even one with a `database_url` of its own. An
        app that was already running is refused. Subprocesses find it in the environment, unless
        they are given another URL. Its apps are stopped at the end.
        """
        from ._clock import Clock

        if self._server is None:
            raise Invalid(_NOT_OPEN)
        with self._server.site() as (url, key_path, owner):
            ledger = Ledger(url, Clock(owner))
            try:
                with environment(url, key_path), diverting(url):
                    yield ledger
            finally:
                ledger._clock = None

    def run(
        self,
        app: App,
        scenario: Action,
        check: Check,
        *,
        reset: Action | None = None,
        approver: Approver | None = None,
        signaller: Signaller | None = None,
        replier: Replier | None = None,
        only: str | None = None,
        timeout: Duration = 30,
    ) -> list[Trial]:
        """Runs `scenario` cleanly, and then once for each fault at each step of that run.

        A step is the first attempt at an effect, an undo, a confirm or a cancel, and has its tool's
        name: `charge#2` is the second effect of `charge`, and `reserve.confirm` a confirm. Sending
        a signal or a message is no step, but `app.status(id)` shows a message that was sent.

        The five functions may be async. Returns the trials. The first failure is raised, with a
        note that names its trial.

        - `scenario` takes no arguments. After a crash it is called again only to re-enter a block,
          or to bring an omitted argument to a call outside a workflow function.
        - `check` takes the `Trial` once it is at rest. It fails by raising, or by returning a
          generator or any falsy value but None.
        - `reset` is called before each trial, to clear your provider. The ledger is fresh, apart
          from what `reset` itself runs.
        - `approver` takes each hold that waits for approval, before any time is skipped. What it
          lets out is a step like any other, and what it leaves undecided stays held.
        - `signaller` takes the workflow's id and the signal's name of each `receive` that has to
          wait, before any time is skipped. If it sends nothing, that times out or stays waiting.
        - `replier` takes the destination and the payload of each `ask`, and returns its reply.
          Without one, an ask times out or stays waiting.
        - `only` names the one trial to run: `clean`, or `FAULT:STEP`. A scenario with no effect
          fails unless this is `clean`, as it would be to test that a veto sends nothing.
        - `timeout` is the real time in which a trial must come to rest.

        While nothing is in flight, the clocks of the worker and the database jump to whatever is
        due next: a retry, a timer, or a turn under a limit. Schedules do not fire. A trial is at
        rest when nothing is due. A hold counts as due until it has outlasted the longest sum of
        `timeout`, `wait`, and `settles_in` or a rate's period among the tools that were used, and
        any Retry-After. A block's deadline is not waited for, and `asyncio.sleep` is not skipped.
        A re-run that diverges takes a real second to be held, and several in a concurrent branch,
        as does a wait behind held work, or a timer of a function that stays in memory.

        A crashed worker's code is frozen at its pending or next call to Onceward, and keeps any
        lock that it holds. It is cancelled after the check: its `finally` blocks run then, and can
        call no tool.
        """
        __tracebackhide__ = True
        return self._run(
            self._setting(app, scenario, approver, signaller, replier, timeout), check, reset, only
        )

    async def run_async(
        self,
        app: App,
        scenario: Action,
        check: Check,
        *,
        reset: Action | None = None,
        approver: Approver | None = None,
        signaller: Signaller | None = None,
        replier: Replier | None = None,
        only: str | None = None,
        timeout: Duration = 30,
    ) -> list[Trial]:
        """The same, with async code on the caller's event loop instead of on the rig's."""
        __tracebackhide__ = True
        setting = self._setting(app, scenario, approver, signaller, replier, timeout)
        setting = setting._replace(home=Mailbox(asyncio.get_running_loop()))
        running = asyncio.create_task(asyncio.to_thread(self._run, setting, check, reset, only))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            setting.cancelled.set()
            await asyncio.gather(running, return_exceptions=True)
            raise

    def _setting(
        self,
        app: App,
        scenario: Action,
        approver: Approver | None,
        signaller: Signaller | None,
        replier: Replier | None,
        timeout: Duration,
    ) -> "Setting":
        from ._course import Setting

        if self._parts is None:
            raise Invalid(_NOT_OPEN)
        if not (isinstance(app, App) and callable(scenario)):
            raise Invalid(
                "Pass the app, and then a function that can be called for each trial, as in "
                'run(app, lambda: book("7"), check).'
            )
        if isinstance(scope.get(), InWorkflow):
            raise Invalid(
                "Trials cannot run inside a workflow: their calls would join it, on its own "
                "ledger. Begin the workflow in the scenario."
            )
        if not (approver is None or callable(approver)):
            raise Invalid(
                "approver must be a function of a hold, as in "
                'lambda hold: app.approve(hold.effect_id, by="test").'
            )
        if not (signaller is None or (callable(signaller) and is_function_of(signaller, 2))):
            raise Invalid(
                "signaller must be a function of a workflow's id and a signal's name, as in "
                'lambda id, name: app.signal(id, name, "yes").'
            )
        if not (replier is None or (callable(replier) and is_function_of(replier, 2))):
            raise Invalid(
                "replier must be a function of an ask's destination and payload, as in "
                'lambda destination, payload: {"approved": True}.'
            )
        hooks, limit = (approver, signaller, replier), seconds("timeout", timeout)
        return Setting(app, scenario, *hooks, *self._parts, limit, threading.Event())

    def _run(
        self, setting: "Setting", check: Check, reset: Action | None, only: str | None
    ) -> list[Trial]:
        __tracebackhide__ = True
        fault, step = (None, None) if only is None else named(only)
        if not self._in_use.acquire(blocking=False):
            raise Invalid("This rig is already running trials. It runs one at a time.")
        try:
            with guarding(setting.app):
                first, steps = _try(setting, check, reset, fault, step, idle=only == CLEAN)
                rest = [(f, step) for step in steps for f in FAULTS] if only is None else []
                return [first, *(_try(setting, check, reset, *each)[0] for each in rest)]
        finally:
            self._in_use.release()


def _try(
    setting: "Setting",
    check: Check,
    reset: Action | None,
    fault: Fault | None,
    step: str | None,
    idle: bool = False,
) -> tuple[Trial, list[str]]:
    """With `idle`, the scenario may send nothing."""
    from ._course import Course

    __tracebackhide__ = True
    plot, trial = Plot(fault, step, setting.app._lease), None
    course = Course(setting, plot)
    try:
        with _refusals_first(setting.app), contextlib.closing(course):
            if reset:
                course.host.places.finish(reset())
            trial = Trial(fault, step, course)
            plot.armed = False
            if not (plot.steps or idle):
                raise no_effects(course.error, trial.holds, trial.state) from course.error
            if fault and not plot.fired:
                raise AssertionError(
                    f"The fault never fired: this trial had no step {step}, only "
                    f"{', '.join(plot.steps)}. The scenario must take the same steps each time, "
                    "so have reset= clear whatever it depends on."
                )
            _judge(course.host.places.finish(check(trial)))
        return trial, plot.steps
    except BaseException as error:
        error.add_note(_note(name_of(fault, step), trial))
        raise
    finally:
        if trial:
            trial._course = None


@contextlib.contextmanager
def _refusals_first(app: App) -> Iterator[None]:
    """A refused call fails the trial, and is the likely cause of any other failure."""
    guard = guards[app]
    try:
        yield
    except Exception as error:
        if guard.refusal:
            raise guard.refusal from error
        raise
    if guard.refusal:
        raise guard.refusal


def _judge(verdict: object) -> None:
    __tracebackhide__ = True
    if inspect.isgenerator(verdict) or inspect.isasyncgen(verdict):
        raise AssertionError("The check returned a generator, so it has checked nothing.")
    if verdict is not None and not verdict:
        raise AssertionError(f"The check returned {verdict!r}.")


def _note(name: str, trial: Trial | None) -> str:
    lines = [f"In the trial {name}. To run it alone, pass only={name!r}."]
    if trial:
        cause = f" ({trial.status.cause})" if trial.status.cause else ""
        lines.append(f"{trial.status.id} is {trial.state}{cause}.")
        lines += [f"Held: {hold.reason}" for hold in trial.holds]
    return "\n".join(lines)


@contextlib.contextmanager
def _loop() -> Iterator[Mailbox]:
    """One loop for all trials, since a module's async client is tied to the first that uses it."""
    home, running = Mailbox(asyncio.new_event_loop()), threading.Event()
    home.loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix=RIG_THREADS))
    threading.Thread(target=_serve, args=(home.loop,), name=RIG_THREADS, daemon=True).start()
    home.post(running.set)
    running.wait()
    try:
        yield home
    finally:
        home.post(home.loop.stop)
