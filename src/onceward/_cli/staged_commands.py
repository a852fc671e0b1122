"""How `onceward stage` hands a command to the `onceward try` that it is in: as a file."""

import os
import shutil
import time
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from .._core.errors import Invalid
from .._core.records.identity import shorten
from .._files import durable

MOST = 512 << 10  # bytes of input
SPOOL, ROOT = "ONCEWARD_TRY_STAGED", "ONCEWARD_TRY_ROOT"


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
