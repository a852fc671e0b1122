"""Options that several commands share."""

import contextlib
import getpass
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer

from .. import _settings
from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.messaging.producer import checked_app
from .._core.records.identity import shorten
from .._files import durable

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _app_name(name: str | None) -> str | None:
    if name is not None:
        checked_app(name)
    return name


def secret_file(option: typer.CallbackParam, path: Path | None) -> Path | None:
    """The callback of an option that takes the path of a secret."""
    if path is not None and _settings.is_pasted(str(path)):
        raise _settings.pasted(option.opts[0])
    return path


@contextlib.contextmanager
def new_secret_file(path: Path) -> Iterator[TextIO]:
    """It is made first, so that no key is issued that could not be kept. An error removes it."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise Invalid(f"Cannot create {path}: {error.strerror}. No key was issued.") from None
    with open(descriptor, "w", encoding="utf-8") as file, contextlib.ExitStack() as undo:
        undo.callback(path.unlink)
        yield file
        durable.flush(file)
        undo.pop_all()
    durable.sync(path.parent)


def duration(option: str, text: str) -> float:
    if not (found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?([smhd])", text.strip())):
        raise Invalid(
            f"{option} must be a number and one of s, m (minutes), h and d, such as 30d, not "
            f"{shorten(text, 40)!r}."
        )
    return seconds(option, float(found[1]) * _UNITS[found[2]])


def decider(by: str | None) -> str:
    try:
        return getpass.getuser() if by is None else by
    except (KeyError, OSError):
        raise Invalid("This user has no login name. Say who decides with --by.") from None


DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        "--database-url",
        metavar="URL",
        help="The ledger. By default $ONCEWARD_DATABASE_URL, else the embedded database.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
OnlyApp = Annotated[
    str | None, typer.Option("--app", metavar="NAME", callback=_app_name, help="Only this app.")
]
WhichApp = Annotated[
    str | None,
    typer.Option(
        "--app", metavar="NAME", callback=_app_name, help="The app, if several have this id."
    ),
]
By = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decides. By default your login name.")
]
