"""How the ledger knows a server: by a name, and by a digest of where it runs."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from ... import _settings
from ..._core.dedup.servers import ref
from ..._core.records.identity import checked_name

LONGEST_NAME = 60

_INCIDENTAL = re.compile(r"_|SHLVL|PWD|OLDPWD|TERM.*")
# What editors, terminals and desktops set anew at each start. None of it may choose an account,
# so a maker who also has a service gets no prefix.
_OF_THE_SESSION = re.compile(
    r"(VSCODE|ELECTRON|GIO|GNOME|KDE|KONSOLE|KITTY|ITERM|WEZTERM|ALACRITTY|GHOSTTY|VTE|XPC|DBUS"
    r"|XDG_SESSION|XDG_ACTIVATION|FNM|__MISE|DIRENV|STARSHIP)_.*|__CF.*|TMUX(_PANE)?|STY|WINDOWID"
    r"|(MAN|INFO)?PATH|SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)|GPG_(AGENT_INFO|TTY)"
    r"|(WAYLAND_)?DISPLAY|XAUTHORITY|XDG_VTNR|INVOCATION_ID|JOURNAL_STREAM|MANAGERPID"
    r"|SYSTEMD_EXEC_PID|SESSION_MANAGER|DESKTOP_STARTUP_ID|SECURITYSESSIONID|LaunchInstanceID"
    r"|WSL_INTEROP|WT_SESSION|ATUIN_SESSION|GIT_ASKPASS|TMPDIR|LANG|LC_(ALL|CTYPE|TERMINAL.*)"
    r"|COLORTERM|COLUMNS|LINES|LS_COLORS|CURSOR_TRACE_ID|ZED_TERM|CODEX_THREAD_ID|CLAUDECODE"
    r"|CLAUDE_PID|CLAUDE_CODE_(SSE_PORT|ENTRYPOINT|SESSION_ID)"
)
_SECRET = re.compile(r"-.*(key|token|secret|pass|auth|header)[^=]*$", re.IGNORECASE)
_LAUNCHER = re.compile(r"env|npx|bunx|uvx?|pipx|run|node|deno|docker|python[\d.]*|(ba)?sh")


class Program(NamedTuple):
    command: Sequence[str]
    env: Mapping[str, str]
    cwd: str

    @classmethod
    def inheriting(cls, command: Sequence[str]) -> "Program":
        """It runs as this process does, but is not told where the ledger and its key are."""
        return cls(command, _settings.for_other_programs(), os.getcwd())


class Endpoint(NamedTuple):
    url: str
    headers: Mapping[str, str]
    sse: bool


class Identity(NamedTuple):
    name: str
    place: str


def of_command(program: Program, given_id: str | None) -> Identity:
    """A server that follows `--` on the command line."""
    if given_id is not None:
        return _of_id(given_id)
    telling = {key: value for key, value in program.env.items() if not _INCIDENTAL.fullmatch(key)}
    name = f"{_word(program.command)}-{_digest(program.command)[:8]}"
    return Identity(name, _digest([program.cwd, socket.gethostname(), telling]))


def of_configured(key: str, source: Program | Endpoint, given_id: str | None) -> Identity:
    """A server that a config file has under `key`."""
    if given_id is not None:
        return _of_id(given_id)
    host = socket.gethostname() if isinstance(source, Program) else None
    return Identity(fit(key), _digest([source, host]))


class Recognised(NamedTuple):
    place: str
    program: str
    formerly: tuple[str, ...]


def recognised(source: Program | Endpoint, known: Identity) -> Recognised:
    """Where a server runs, less what it has inherited from its client's session.

    Writes may be on record under the digest of the whole environment, so that is kept beside it.
    """
    if isinstance(source, Endpoint):
        return Recognised(known.place, fit(urlsplit(source.url).hostname or ""), ())
    program = _word(source.command)
    if known != of_command(source, None):
        return Recognised(known.place, program, ())
    env = {key: value for key, value in source.env.items() if not _OF_THE_SESSION.fullmatch(key)}
    place = of_command(source._replace(env=env), None).place
    return Recognised(place, program, (ref(*known),))


def _of_id(given_id: str) -> Identity:
    return Identity(checked_name("a server", given_id), "")


def fit(name: str) -> str:
    """Fit for a tool's name with any client, and with no `__`, which ends a prefix."""
    words = re.findall(r"[A-Za-z0-9-]+", name)
    return "_".join(words)[:LONGEST_NAME].rstrip("_") or f"server-{_digest(name)[:8]}"


def _word(command: Sequence[str]) -> str:
    """It goes into logs and the ledger, so it must not come from where a secret may be."""
    previous = ""
    for argument in command:
        hidden = "://" in argument or _SECRET.match(previous)
        previous = argument
        if hidden:
            continue
        argument = argument.strip().partition(" ")[0]  # it may be a shell's command line
        word = re.split("[@.:]", argument.rpartition("/")[2])[0]
        if word and word[0] != "-" and "=" not in argument and not _LAUNCHER.fullmatch(word):
            return fit(word)[:30]
    return "server"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
