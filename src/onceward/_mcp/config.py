"""Which servers to front, from a command or from the `mcpServers` JSON that clients use."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from .._contracts import files
from .._contracts.format import TIMEOUT, ContractFile, Part, Seconds, Span, ToolContract
from .._core.errors import Invalid
from .._core.identity import checked_name, shorten
from .._core.profiles import PROFILES
from .._core.records import Json
from . import dialects, identity
from .identity import LONGEST_NAME
from .identity import Endpoint as Endpoint
from .identity import Program as Program
from .ports import Rules

MOST_SERVERS = 100

_OURS = "ONCEWARD_"
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)
_DEFAULTS = Rules()
_LOCAL = ("stdio", "local")
_Transport = Literal[
    "stdio", "local", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"
]


class Entry(NamedTuple):
    source: Program | Endpoint
    prefix: str  # of its tools and prompts; empty if it is the only server
    name: str
    place: str
    contracts: Mapping[str, ToolContract]
    timeout: float
    only: Sequence[str] = ("*",)  # the tools that the user has left switched on
    without: Sequence[str] = ()

    def allows(self, tool: str) -> bool:
        return ("*" in self.only or tool in self.only) and tool not in self.without


class _Rules(Part):
    app: str = _DEFAULTS.app
    replay_window: Seconds = _DEFAULTS.replay_window
    workflows: bool = _DEFAULTS.workflows
    require: list[str] = Field(default_factory=list)
    deadline: Span = _DEFAULTS.deadline
    lease: Span = _DEFAULTS.lease


class _Settings(Part):
    contracts: Json = None
    id: Annotated[str, Field(max_length=LONGEST_NAME)] | None = None
    timeout: Span = TIMEOUT


class _Server(BaseModel):
    """Clients add keys of their own, so unknown ones pass."""

    model_config = ConfigDict(strict=True)

    type: _Transport | None = Field(
        None, validation_alias=AliasChoices("type", "transport", "transportType")
    )
    command: str | None = None
    args: list[str | int] = []
    env: dict[str, Json] = {}
    env_file: str | None = Field(None, validation_alias="envFile")
    cwd: str | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    disabled: bool = False
    enabled: bool = True
    only: list[str] = Field(
        ["*"], validation_alias=AliasChoices("includeTools", "enabledTools", "tools")
    )
    without: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))
    onceward: _Settings = _Settings()

    @model_validator(mode="before")
    @classmethod
    def _what_counts(cls, given: Json) -> Json:
        if not isinstance(given, dict):
            return given
        if given.get("disabled") is True or given.get("enabled") is False:
            return {"disabled": True}
        return {key: value for key, value in given.items() if value is not None}


class _File(BaseModel):
    model_config = ConfigDict(strict=True)

    servers: dict[str, _Server] = Field(
        validation_alias=AliasChoices("mcpServers", "servers", AliasPath("mcp", "servers"))
    )
    onceward: _Rules = _Rules()


def rules(given: Mapping[str, Json], where: str) -> Rules:
    own = files.validated(_Rules, given, where)
    checked_name("an app", own.app)
    if unknown := [profile for profile in own.require if profile not in PROFILES]:
        raise Invalid(
            f"{where}, at require: {shorten(unknown[0])!r} is none of {', '.join(PROFILES)}."
        )
    return Rules(**own.model_dump(exclude={"note"}))


def from_command(command: Sequence[str], settings: Mapping[str, Json]) -> Entry:
    if not shutil.which(command[0]):
        raise Invalid(f"{shorten(command[0])} is no program that can be run. Check it and $PATH.")
    own = files.validated(_Settings, settings, "The command line")
    env = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    program = Program(command, env, os.getcwd())
    return _entry(program, "", identity.of_command(program, own.id), own, Path())


def from_file(path: Path) -> tuple[list[Entry], dict[str, Json]]:
    """The servers, and those rules that the file sets."""
    file = files.validated(_File, dialects.read_json(path), str(path))
    if len(file.servers) > MOST_SERVERS:
        raise Invalid(f"{path} has more servers than the limit of {MOST_SERVERS}.")
    entries: dict[str, Entry] = {}
    for key, server in file.servers.items():
        if server.disabled:
            continue
        try:
            source = _source(server, path.parent)
            if isinstance(source, Program) and _fronts(source, path):
                raise Invalid(
                    "It starts a gateway on this same file, which would never end. "
                    "Keep the servers in a file of their own."
                )
            # A disabled server counts, so that switching one off renames no other's tools.
            prefix = identity.fit(key) if len(file.servers) > 1 else ""
            known = identity.of_configured(key, source, server.onceward.id)
            entry = _entry(source, prefix, known, server.onceward, path.parent)
            entry = entry._replace(only=server.only, without=server.without)
            for other, earlier in entries.items():
                if entry.name == earlier.name or entry.prefix == earlier.prefix:
                    raise Invalid(f"Its name or id is too like that of {shorten(other)!r}.")
        except Invalid as error:
            raise Invalid(f"{path}, server {shorten(key)!r}: {error}") from None
        entries[key] = entry
    if not entries:
        raise Invalid(f"{path} has no server that is enabled.")
    given = file.onceward.model_dump(exclude_unset=True)
    rules(given, str(path))
    return list(entries.values()), given


def _entry(
    source: Program | Endpoint, prefix: str, known: identity.Identity, own: _Settings, folder: Path
) -> Entry:
    contracts: Mapping[str, ToolContract] = {}
    if isinstance(own.contracts, str):
        contracts = files.load(own.contracts, folder).tools
    elif own.contracts is not None:
        contracts = files.validated(ContractFile, own.contracts, "Its contracts").tools
    return Entry(source, prefix, known.name, known.place, contracts, own.timeout)


def _fronts(program: Program, config: Path) -> bool:
    words = [part for word in program.command for part in word.split("=", 1)]
    named = (os.path.join(program.cwd, b) for a, b in itertools.pairwise(words) if a == "--config")
    return "mcp" in words and os.path.realpath(config) in map(os.path.realpath, named)


def _source(server: _Server, folder: Path) -> Program | Endpoint:
    def expanded(text: str) -> str:
        if "\0" in text:
            raise Invalid("It has a NUL character in a setting.")
        return dialects.expanded(text, folder)

    def path(text: str) -> Path:
        return folder / os.path.expanduser(expanded(text))

    if server.command and not server.url and server.type in (None, *_LOCAL):
        program = os.path.expanduser(expanded(server.command))
        command = [program, *(expanded(str(word)) for word in server.args)]
        env = dialects.read_env(path(server.env_file)) if server.env_file else {}
        env |= {
            name: expanded(value) if isinstance(value, str) else json.dumps(value)
            for name, value in server.env.items()
            if value is not None
        }
        return Program(command, env, os.path.abspath(path(server.cwd) if server.cwd else "."))
    if server.url and not server.command and server.type not in _LOCAL:
        if server.env_file:
            raise Invalid("Its envFile would have no effect: only a command can have one.")
        headers = {name: expanded(value).strip() for name, value in server.headers.items()}
        for name, value in headers.items():
            if ":" in name or not _HEADER.fullmatch(f"{name}:{value}"):
                raise Invalid(f"The header {shorten(name)!r} has a character that HTTP forbids.")
        url = _checked_url(expanded(server.url))
        looks_sse = urlsplit(url).path.rstrip("/").endswith("/sse")
        return Endpoint(url, headers, server.type == "sse" if server.type else looks_sse)
    raise Invalid("It needs either a command (type stdio) or a url (type http or sse).")


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise Invalid("Its url must be http:// or https://, a host, and a valid port if any.")
