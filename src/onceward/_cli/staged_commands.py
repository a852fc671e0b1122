"""How `onceward stage` hands a command to the `onceward try` that it is in: as a file."""

import hashlib
import json
import os
import re
import secrets
import shutil
import time
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from .. import _settings
from .._core.errors import Invalid
from .._core.records.identity import shorten
from .._files import durable

MOST = 512 << 10  # bytes of input
SPOOL, ROOT = "ONCEWARD_TRY_STAGED", "ONCEWARD_TRY_ROOT"

# What differs between any two shells of one person.
_OF_THE_TERMINAL = re.compile(
    r"_|(OLD)?PWD|SHLVL|LINES|COLUMNS|(COLOR)?TERM|(I?TERM|GNOME_TERMINAL|KITTY|KONSOLE|WT)_\w+"
    r"|WINDOWID|TMUX(_PANE)?|STY|WINDOW|(GPG|SSH)_TTY|SSH_(CLIENT|CONNECTION)|XDG_SESSION_ID"
)
_ROUNDS = 5000  # which slow the guessing of a password from its digest


class StagedCommand(BaseModel):
    command: list[str] = Field(min_length=1)
    cwd: str  # within the folder, unless it is absolute
    input: str


def add(command: list[str], given: bytes) -> None:
    if not (spool := os.environ.get(SPOOL)):
        raise Invalid("`onceward stage` works only inside `onceward try`. Nothing was run.")
    if not shutil.which(command[0]):
        raise Invalid(f"{shorten(command[0])} is no program that can be run. Nothing was staged.")
    if len(given) > MOST:
        raise Invalid(f"Its input is over the limit of {MOST:,} bytes. Nothing was staged.")
    cwd, root = Path.cwd(), Path(os.environ[ROOT]).resolve()
    where = cwd.relative_to(root) if cwd.is_relative_to(root) else cwd
    try:
        staged = StagedCommand(command=command, cwd=str(where), input=given.decode())
        data = staged.model_dump_json().encode()
    except ValueError:
        raise Invalid("The command and its input must be UTF-8. Nothing was staged.") from None
    with durable.writing(Path(spool, f"{time.time_ns()}-{os.getpid()}.json")) as file:
        file.write(data)


def read(spool: Path) -> dict[str, StagedCommand]:
    """By names of their own, in the order of staging."""
    found = {}
    for path in sorted(spool.glob("*.json")):
        try:
            found[path.stem] = StagedCommand.model_validate_json(path.read_bytes())
        except ValidationError:
            raise Invalid(f"{path} was not written by `onceward stage`. Delete it.") from None
    return found


class Environment:
    """The one in which a try's commands were staged. Of each value it keeps a salted digest."""

    def __init__(self, spool: Path) -> None:
        self._path = spool.with_name("environment.json")  # out of a contained command's sight

    def adopt(self) -> None:
        """Makes it that of this process."""
        salt = secrets.token_hex(16)
        with durable.writing(self._path, private=True) as file:
            file.write(json.dumps([salt, _digests(salt)]).encode())

    def differences(self) -> list[str]:
        """The variables in which that of this process differs: all, if nothing is known."""
        salt, then = json.loads(self._path.read_bytes()) if self._path.exists() else ("", {})
        return sorted({name for name, _ in then.items() ^ _digests(salt).items()})


def _digests(salt: str) -> dict[str, str]:
    return {
        name: hashlib.pbkdf2_hmac(
            "sha256", os.fsencode(f"{name}={text}"), salt.encode(), _ROUNDS
        ).hex()
        for name, text in _settings.for_other_programs().items()
        if not _OF_THE_TERMINAL.fullmatch(name)
    }
