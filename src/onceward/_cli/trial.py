"""One `onceward try`: a block with a workspace, whose staged effects are commands."""

import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import _settings
from .._app.app import App
from .._app.workspace import Workspace
from .._core.errors import Aborted, Held, Invalid, Refused, Stale, Unavailable
from .._core.records.identity import shorten
from .._core.workflow.flow import diff_of
from .._core.workflow.state import Workflow
from .._workspace import sandbox
from .._workspace.home import Home, copy_path
from . import ledger, logs, pages, staged_commands, terminal
from .staged_commands import Environment, StagedCommand

APP, PREFIX = "try", "try-"
LASTS = 7 * 86400
LONGEST_COMMAND = 600
NOT_RUN = 127


class _Discarded(Exception):
    pass


def run(
    command: Sequence[str],
    folder: Path | None,
    keep: bool | None,
    id: str | None,
    writable: Sequence[Path],
    url: str | None,
) -> int:
    logs.nowhere("onceward")
    trial = _Trial(App(APP, database_url=ledger.chosen(url), embedded=True, lease=5), id)
    with ledger.plain_errors(), trial.app:
        try:
            return trial.play(command, folder, keep, writable)
        except Stale as stale:
            terminal.say(("Nothing was kept yet. Others have changed the same files:", "bold"))
            pages.diff(stale.diff)
            terminal.say("Both versions are now in these, or beside them:")
            for path in stale.files:
                terminal.say(f"  {path}")
            terminal.say(f"Mend them, and run `onceward try --resume {trial.id}`.")
        except (Held, Unavailable) as held:
            terminal.prose(f"{held} Then run `onceward try --resume {trial.id}`.")
        except Aborted as aborted:
            terminal.prose(str(aborted))
    return 1


class _Trial:
    def __init__(self, app: App, id: str | None) -> None:
        self.app, self._is_new = app, id is None
        self.id = id or PREFIX + secrets.token_hex(4)
        self._home = Home(_settings.workspaces())
        self._site = self._home.prepare()

    def _offer_commands(self) -> Callable[..., object]:
        """Gives what stages one. No other try or host has this tool, so none runs its commands."""
        tool = f"command-{self._site}-{self.id}"

        @self.app.tool(key="name", name=tool, timeout=LONGEST_COMMAND, wait=1, pause_after=None)
        def carry_out(name: str, command: list[str], cwd: str, input: str) -> None:
            try:
                env = _settings.for_other_programs()
                done = subprocess.run(command, cwd=cwd, input=input.encode(), env=env)
            except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
                raise Refused(f"it could not be started: {error}") from None
            done.check_returncode()

        return carry_out.on_commit

    def play(
        self,
        command: Sequence[str],
        folder: Path | None,
        keep: bool | None,
        writable: Sequence[Path],
    ) -> int:
        if not self._is_new:
            workflow = self._workflow()
            if workflow.phase == "open":
                folder = Path(next(iter(workflow.workspaces)))
            elif command or keep is False:
                raise Invalid(f"{self.id} is {workflow.phase}, so it can no longer be changed.")
            else:
                return self._go_on(workflow, keep)
        if command and os.sep not in command[0] and not shutil.which(command[0]):
            raise Invalid(f"{shorten(command[0])} is no program that can be run. Check $PATH.")
        status = 0
        try:
            with self.app.begin(self.id, deadline=LASTS) as turn:
                work = self.app.workspace_sync(folder or Path.cwd())
                (spool := _spool(work.path)).mkdir(exist_ok=True)
                if command and not _may_run_here(spool, keep):
                    turn.suspend()
                    return self._left_open(1)
                status = _run_in(work, spool, command, writable) if command else 0
                staged = staged_commands.read(spool)
                has_any = _show(work, staged)
                if not has_any and self._is_new:
                    raise _Discarded("It has changed nothing, and staged nothing.")
                keeps = _ask("Keep them?") if keep is None else None if keep and status else keep
                if keeps and staged and not _may_run_here(spool, keep):
                    keeps = None
                if keeps is None:
                    turn.suspend()
                elif not keeps:
                    raise _Discarded("Discarded. The folder is as it was, and nothing was run.")
                elif staged:
                    self._stage(work, staged)
        except _Discarded as why:
            terminal.say(str(why))
            return status if keep else 0
        if keeps is None:
            return self._left_open((keep and status) or 1)
        terminal.say("Kept.")
        return 0

    def _stage(self, work: Workspace, staged: dict[str, StagedCommand]) -> None:
        stage = self._offer_commands()
        for name, one in staged.items():
            words = [word.replace(str(work.path), str(work.folder)) for word in one.command]
            stage(f"{self.id}/{name}", words, str(work.folder / one.cwd), one.input)

    def _left_open(self, status: int) -> int:
        terminal.say(f"It is left open. Go on with `onceward try --resume {self.id}`.")
        return status

    def _workflow(self) -> Workflow:
        workflow = self.app._session().workflow(self.id).wait()
        if workflow is None or not (workflow.workspaces or workflow.finished):
            raise Invalid(f"There is no try {shorten(self.id)!r}. See `onceward list --app {APP}`.")
        return workflow

    def _go_on(self, workflow: Workflow, keep: bool | None) -> int:
        """With a commit or an abort that was decided on."""
        for opened in workflow.workspaces.values() if workflow.phase == "committing" else ():
            spool = _spool(copy_path(self._home.path / opened.id, Path(opened.folder), ""))
            if not _may_run_here(spool, keep):
                return self._left_open(1)
            self._offer_commands()
        with self.app.begin(self.id):
            pass
        terminal.say("Kept.")
        return 0


def _spool(copy: Path) -> Path:
    return copy.parents[1] / "staged"


def _may_run_here(spool: Path, keep: bool | None) -> bool:
    """A command gets another environment than it was staged in only if a person says so."""
    environment, is_gone = Environment(spool), not spool.is_dir()
    if is_gone or staged_commands.read(spool):
        if not (names := environment.differences()):
            return True
        terminal.say(
            "Its staged commands were to run in an environment from which this one differs in "
            f"{shorten(', '.join(names), 1000)}."
        )
        if keep is not None or not _ask("Run them in this one?"):
            return False
    if not is_gone:
        environment.adopt()
    return True


def _run_in(work: Workspace, spool: Path, command: Sequence[str], writable: Sequence[Path]) -> int:
    here, root = Path.cwd(), work.path
    inner = here.relative_to(work.folder) if here.is_relative_to(work.folder) else Path()
    inner = inner if (work.path / inner).is_dir() else Path()
    if why := sandbox.why_not():
        terminal.note(
            f"Absolute paths are not contained, as {why}. Whatever the command writes outside "
            f"{work.path}, even in {work.folder}, is there at once and for good."
        )
    else:
        root, places = work.folder, [path.resolve() for path in writable]
        mounts = sandbox.Mounts(places, _settings.home().resolve(), [spool])
        command = sandbox.contained(command, work.folder, work.path, root / inner, mounts)
    told = {staged_commands.SPOOL: spool, staged_commands.ROOT: root, "PWD": root / inner}
    env = _settings.for_other_programs() | {name: str(path) for name, path in told.items()}
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    try:
        status = subprocess.run(command, cwd=work.path / inner, env=env).returncode
    except OSError as error:
        terminal.note(f"{command[0]} could not be started: {error.strerror}.")
        return NOT_RUN
    finally:
        signal.signal(signal.SIGINT, before)
    if status:
        terminal.note(f"The command has failed, with the status {status}.")
    return status if status >= 0 else 128 - status


def _show(work: Workspace, staged: dict[str, StagedCommand]) -> bool:
    """Whether there is anything to keep."""
    changes = work.changes_sync()
    pages.diff(diff_of(changes))
    for one in staged.values():
        terminal.say((f"=== staged {shlex.join(one.command)}", "bold"))
        if one.cwd != ".":
            terminal.say((f"in {one.cwd}", "dim"))
        for line in one.input.splitlines():
            terminal.say(f"< {line}")
    if changes or staged:
        counts = (
            terminal.count(len(changes), "change"),
            terminal.count(len(staged), "staged command"),
        )
        terminal.say(f"{counts[0]} to {work.folder}, and {counts[1]}.")
    return bool(changes or staged)


def _ask(question: str) -> bool | None:
    """None for no answer, which must not cost the work."""
    while True:
        print(f"{question} [y]es, [n]o, [l]ater: ", end="", file=sys.stderr, flush=True)
        try:
            answer = input().strip().lower()
        except (EOFError, KeyboardInterrupt):
            answer = "l"
        for word, keeps in (("yes", True), ("no", False), ("later", None)):
            if answer in (word, word[0]):
                return keeps
