"""Which servers to front, from a command or from a client's settings file."""

import functools
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..._contracts import files
from ..._contracts.format import ContractFile, ToolContract
from ..._core.errors import Invalid
from ..._core.isolation.profiles import PROFILES
from ..._core.records.identity import checked_name, shorten
from ..._core.records.types import Json
from ..gateway.ports import Rules
from . import dialects, identity
from .dialects import LOCAL, Server, Settings
from .identity import Endpoint as Endpoint
from .identity import Program as Program
from .own_settings import OfFile, OfServer
from .variables import Variables

_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)


class ServerConfig(NamedTuple):
    source: Program | Endpoint
    prefix: str  # of its tools and prompts; empty if it is the only server
    name: str
    place: str
    contracts: Mapping[str, ToolContract]
    timeout: float
    only: frozenset[str] | None = None  # the tools that the user has left switched on
    without: frozenset[str] = frozenset()
    named: Mapping[str, str] = {}  # the tools that it must have, and which setting says so
    read_timeout: float | None = None
    start_timeout: float | None = None
    required: bool = False  # the gateway does not start without it
    workspace: Path | None = None  # the folder that each workflow has its own copy of

    def allows(self, tool: str) -> bool:
        return (self.only is None or tool in self.only) and tool not in self.without


def rules(given: Mapping[str, Json], where: str) -> Rules:
    own = files.validated(OfFile, given, where)
    checked_name("an app", own.app)
    if unknown := [profile for profile in own.require if profile not in PROFILES]:
        raise Invalid(
            f"{where}, at require: {shorten(unknown[0])!r} is none of {', '.join(PROFILES)}."
        )
    return Rules(**own.model_dump(exclude={"note"}))


def from_command(command: Sequence[str], settings: Mapping[str, Json]) -> ServerConfig:
    if not shutil.which(command[0]):
        raise Invalid(f"{shorten(command[0])} is no program that can be run. Check it and $PATH.")
    own = files.validated(OfServer, settings, "The command line")
    program = Program.inheriting(command)
    entry = _entry(program, "", identity.of_command(program, own.id), own, files.load)
    return _in_workspace(entry, own.workspace)


def from_file(path: Path) -> tuple[list[ServerConfig], dict[str, Json]]:
    """The servers, and those rules that the file sets."""
    settings, entries = dialects.read(path), dict[str, ServerConfig]()
    filled = Variables(settings.variables, path.parent)
    load = functools.cache(lambda name: files.load(name, path.parent))
    for key, server in settings.servers.items():
        try:
            source = _source(server, filled)
            if isinstance(source, Program) and _fronts(source, path):
                raise Invalid(
                    "It starts a gateway on this same file, which would never end. "
                    "Keep the servers in a file of their own."
                )
            # A disabled server counts, so that switching one off renames no other's tools.
            prefix = identity.fit(key) if settings.several else ""
            known = identity.of_configured(key, source, server.onceward.id)
            entry = _entry(source, prefix, known, server.onceward, load)
            entry = _timed(_filtered(entry, key, server, settings), server, settings)
            folder = server.onceward.workspace
            entry = _in_workspace(entry, folder and str(filled.path(folder)))
            for other, earlier in entries.items():
                if entry.name == earlier.name or entry.prefix == earlier.prefix:
                    raise Invalid(f"Its name or id is too like that of {shorten(other)!r}.")
        except Invalid as error:
            raise Invalid(f"{path}, server {shorten(key)!r}: {error}") from None
        entries[key] = entry
    if not entries:
        raise Invalid(f"{path} has no server that is enabled.")
    given = settings.rules.model_dump(exclude_unset=True)
    rules(given, str(path))
    return list(entries.values()), given


def _entry(
    source: Program | Endpoint,
    prefix: str,
    known: identity.Identity,
    own: OfServer,
    load: Callable[[str], ContractFile],
) -> ServerConfig:
    contracts: Mapping[str, ToolContract] = {}
    if isinstance(own.contracts, str):
        contracts = load(own.contracts).tools
    elif own.contracts is not None:
        contracts = files.validated(ContractFile, own.contracts, "Its contracts").tools
    named = dict.fromkeys(contracts, "contract file")
    return ServerConfig(
        source, prefix, known.name, known.place, contracts, own.timeout, named=named
    )


def _in_workspace(entry: ServerConfig, folder: str | None) -> ServerConfig:
    if folder is None:
        return entry
    if not isinstance(entry.source, Program):
        raise Invalid("Only a server with a command can be put in a workspace.")
    if not os.path.isdir(os.path.expanduser(folder)):
        raise Invalid(f"Its workspace, {shorten(folder)}, is no folder.")
    return entry._replace(workspace=Path(folder).expanduser().resolve())


def _filtered(entry: ServerConfig, key: str, server: Server, settings: Settings) -> ServerConfig:
    """Every filter counts, where a server has several."""
    lists = [frozenset(tools) for tools in server.including.values() if "*" not in tools]
    only = frozenset.intersection(*lists) if lists else None
    without = frozenset(itertools.chain(*server.excluding.values()))
    named = {
        tool: setting
        for setting, tools in (server.including | server.excluding).items()
        for tool in tools
        if tool != "*"
    }
    return entry._replace(
        only=frozenset() if "*" in without else only,
        without=without | {tool.removeprefix(f"{key}__") for tool in settings.without},
        named=named | dict(entry.named),
    )


def _timed(entry: ServerConfig, server: Server, settings: Settings) -> ServerConfig:
    """Our own `timeout` takes the place of the client's."""
    start = server.startup_timeout_sec or (server.startup_timeout_ms or 0) / 1000 or None
    entry = entry._replace(start_timeout=start, required=server.required)
    if "timeout" in server.onceward.model_fields_set:
        return entry
    if (seconds := dialects.timeout_of(server, settings)) is None:
        return entry
    files.validated(OfServer, {"timeout": seconds}, "Its settings")
    return entry._replace(timeout=seconds, read_timeout=seconds)


def _fronts(program: Program, config: Path) -> bool:
    words = [part for word in program.command for part in word.split("=", 1)]
    named = (os.path.join(program.cwd, b) for a, b in itertools.pairwise(words) if a == "--config")
    return "mcp" in words and os.path.realpath(config) in map(os.path.realpath, named)


def _source(server: Server, filled: Variables) -> Program | Endpoint:
    if server.command and not server.url and server.type in (None, *LOCAL):
        if server.bearer_token_env_var or server.http_headers or server.env_http_headers:
            raise Invalid("Its token or headers would have no effect: only a url can have them.")
        program = os.path.expanduser(filled.text(server.command))
        command = [program, *(filled.text(str(word)) for word in server.args)]
        cwd = os.path.abspath(filled.path(server.cwd) if server.cwd else ".")
        return Program(command, _environment(server, filled), cwd)
    if server.url and not server.command and server.type not in LOCAL:
        if server.env_file or server.env_vars:
            setting = "envFile" if server.env_file else "env_vars"
            raise Invalid(f"Its {setting} would have no effect: only a command can have one.")
        url = _checked_url(filled.text(server.url))
        looks_sse = urlsplit(url).path.rstrip("/").endswith("/sse")
        sse = server.type == "sse" if server.type else looks_sse
        return Endpoint(url, _headers(server, filled), sse)
    raise Invalid("It needs either a command (type stdio) or a url (type http or sse).")


def _environment(server: Server, filled: Variables) -> dict[str, str]:
    env = {name: os.environ[name] for name in server.env_vars if name in os.environ}
    env |= filled.env_file(server.env_file) if server.env_file else {}
    for name, value in server.env.items():
        if value is not None:
            env[name] = filled.text(value) if isinstance(value, str) else _as_text(name, value)
    return env


def _as_text(name: str, value: Json) -> str:
    try:
        return json.dumps(value)
    except TypeError:
        raise Invalid(f"Put the value of {shorten(name)} in quotes.") from None


def _headers(server: Server, filled: Variables) -> dict[str, str]:
    given = server.headers | server.http_headers
    headers = {name: filled.text(value).strip() for name, value in given.items()}
    secret = {
        name: filled.variable(variable, "env_http_headers")
        for name, variable in server.env_http_headers.items()
    }
    if server.bearer_token_env_var is not None:
        token = filled.variable(server.bearer_token_env_var, "bearer_token_env_var")
        secret["Authorization"] = f"Bearer {token}"
    replaced = {name.lower() for name in secret}
    headers = {name: v for name, v in headers.items() if name.lower() not in replaced} | secret
    for name, value in headers.items():
        if ":" in name or not _HEADER.fullmatch(f"{name}:{value}"):
            raise Invalid(f"The header {shorten(name)!r} has a character that HTTP forbids.")
    return headers


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise Invalid("Its url must be http:// or https://, a host, and a valid port if any.")
