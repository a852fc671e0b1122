"""Fills in the variables of a client's settings."""

import os
import re
from pathlib import Path

from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._files import read_text
from .syntax import read_env

MOST_FILLED = 256 << 10  # characters, from all variables and environment files together

_BRACED = (
    r"\$\{(?:env:)?(?P<name>[A-Za-z_]\w*|/|(?:input|config|command|workspaceFolder):[\w.-]+)"
    r"(?::-(?P<default>[^{}]*))?\}"
)
_FILE = r"\$\{file:(?P<file>[^{}]+)\}"
_BARE = r"\$(?P<bare>[A-Za-z_][A-Za-z0-9_]*)"

NONE = re.compile(r"(?!)")
USUAL = re.compile(f"{_BRACED}|{_FILE}")
BARE_TOO = re.compile(f"{_BRACED}|{_FILE}|{_BARE}")

_USUAL_NAME = re.compile(r"[A-Z]{1,20}(_[A-Z0-9]{1,20}){1,9}")
_EDITORS = (".vscode", ".cursor")  # their folders in a workspace


class Variables:
    """`forms` is one of the patterns above, and `folder` holds the config file."""

    def __init__(self, forms: re.Pattern[str], folder: Path) -> None:
        self._forms, self._folder = forms, folder
        self._known = _predefined(folder) | dict(os.environ)
        self._files: dict[str, str] = {}
        self._env_files: dict[Path, dict[str, str]] = {}
        self._room = MOST_FILLED

    def text(self, given: str) -> str:
        if "\0" in (filled := self._forms.sub(lambda at: self._counted(self._value(at)), given)):
            raise Invalid("It has a NUL character in a setting.")
        return filled

    def path(self, given: str) -> Path:
        return self._folder / os.path.expanduser(self.text(given))

    def env_file(self, given: str) -> dict[str, str]:
        if (path := self.path(given)) not in self._env_files:
            self._env_files[path] = read_env(self._counted(read_text(path)), str(path))
        return self._env_files[path]

    def variable(self, name: str, setting: str) -> str:
        """People paste the secret itself there, so only what looks like a name is quoted."""
        if not (value := os.environ.get(name, "").strip()):
            shown = f" {name}" if _USUAL_NAME.fullmatch(name) else ""
            raise Invalid(f"The variable{shown} that its {setting} names is not set.")
        return self._counted(value)

    def _counted(self, value: str) -> str:
        self._room -= len(value)
        if self._room < 0:
            raise Invalid(
                "The variables and environment files come to more than the limit of "
                f"{MOST_FILLED:,} characters."
            )
        return value

    def _value(self, found: re.Match[str]) -> str:
        if found.lastgroup == "bare":
            # As Gemini CLI does, since one that is not set may be meant for a shell.
            return os.environ.get(found["bare"], found[0])
        if found.lastgroup == "file":
            if (file := found["file"]) not in self._files:
                self._files[file] = read_text(self._folder / os.path.expanduser(file)).strip()
            return self._files[file]
        name, default = found["name"], found["default"]
        given = self._known.get(name)
        if default is not None:
            return given or default
        if given is None:
            way_out = " Only the editor knows it: use ${env:NAME} instead." if ":" in name else ""
            raise Invalid(
                f"It uses ${{{shorten(name)}}}, which is not set in the environment.{way_out}"
            )
        return given


def _predefined(folder: Path) -> dict[str, str]:
    known = {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}
    above, name = os.path.split(os.path.abspath(folder))
    # The editor's folder at home is for all workspaces, and names none.
    if name in _EDITORS and os.path.realpath(above) != os.path.realpath(known["userHome"]):
        known |= {"workspaceFolder": above, "workspaceFolderBasename": os.path.basename(above)}
    return known
