"""Options that several commands share."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

from .. import _settings
from .._core.errors import Invalid
from .._core.messaging.producer import REMOTE
from .._core.records.identity import checked_name


def _app_name(name: str | None) -> str | None:
    if name is not None:
        checked_name("an app", name.removeprefix(REMOTE))
    return name


def secret_file(option: typer.CallbackParam, path: Path | None) -> Path | None:
    """The callback of an option that takes the path of a secret."""
    if path is not None and _settings.is_pasted(str(path)):
        raise _settings.pasted(option.opts[0])
    return path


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
