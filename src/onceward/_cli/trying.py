"""`try` and `stage`: any command in a workspace, with its files and its effects kept or dropped."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from .._core.errors import Invalid
from .options import DatabaseUrl

commands = typer.Typer()

_PASSES_ON = {"allow_interspersed_args": False}
Command = Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")]


@commands.command("try", context_settings=_PASSES_ON)
def try_(
    command: Command = None,
    folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="What to copy. By default the current one.")
    ] = None,
    keep: Annotated[
        bool | None,
        typer.Option("--keep/--discard", help="Do not ask. --keep holds only if it exits with 0."),
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with a try that was left open.")
    ] = None,
    writable: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", exists=True, help="Let it write there too, for good."),
    ] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Run a command in a private copy of a folder, and keep or discard what it did.

    It shows the diff, and the commands that were put off with `onceward stage`. If you keep them,
    the changes are merged into the real folder, and then each of those commands is run once.

    With bubblewrap, the copy stands at the folder's own path, and all else but /tmp and /dev is
    read-only. The network is never contained.

    A try that you leave open lasts for a week. The exit status is 0 if it was kept, or discarded
    as you asked. It is the command's own if that failed under --keep, and otherwise 1.
    """
    if not (command or resume):
        raise Invalid("Give -- and the command to try, or --resume ID.")
    from . import trial

    raise typer.Exit(trial.run(command or [], folder, keep, resume, writable or [], database_url))


@commands.command(context_settings=_PASSES_ON)
def stage(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Inside `onceward try`, put a command off until the work is kept.

    It is then run once, in the real folder and with the environment of `onceward try`. A try that
    is resumed in another environment asks first. What is piped into this command becomes its
    input: up to 512 KiB of UTF-8. If it fails, or takes more than ten minutes, it may have acted,
    so it is held.
    """
    from . import staged_commands

    given = (
        b""
        if sys.stdin is None or os.isatty(0)
        else sys.stdin.buffer.read(staged_commands.MOST + 1)
    )
    staged_commands.add(command, given)
