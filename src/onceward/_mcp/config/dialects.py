"""What the settings of the common clients say of their servers, in one shape.

A setting that restricts a server, or says how to reach it, is either kept here or refused.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    model_validator,
)

from ..._contracts import files
from ..._contracts.format import Span
from ..._contracts.objects import object_at
from ..._core.errors import Invalid
from ..._core.near_misses import near_miss
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from . import own_settings, syntax, variables

MOST_SERVERS = 100
MOST_KEYS = 50  # of one server
LOCAL = ("stdio", "local")

_CODEX, _ZED = "mcp_servers", "context_servers"
_SECTIONS = ("mcpServers", "servers", "mcp.servers", _CODEX, _ZED)
_IN_SECONDS = ("cline_mcp_settings.json", _ZED)
_GEMINI = ".gemini"
_INCLUDING = ("includeTools", "enabledTools", "enabled_tools", "allowedTools", "tools")
_EXCLUDING = ("excludeTools", "disabledTools", "disabled_tools")

_NO_OAUTH = "the gateway does no OAuth. Give a token in a header instead"
_NO_HELPER = "the gateway runs no program for headers. Take them from variables instead"
_HERE = "the gateway starts a server on its own machine"
_NO_PROMPT = 'the gateway cannot make the client ask. Set "approval" in the tool\'s contract'
_UNENFORCEABLE = {
    **dict.fromkeys(("oauth", "auth", "authProviderType", "scopes", "oauth_resource"), _NO_OAUTH),
    **dict.fromkeys(("headersHelper", "http_headers_helper"), _NO_HELPER),
    **dict.fromkeys(("remote", "environment_id"), _HERE),
    **dict.fromkeys(("default_tools_approval_mode", "approval_mode"), _NO_PROMPT),
    "bearer_token": "Codex refuses it too. Use bearer_token_env_var",
    "sandboxEnabled": "the gateway has no sandbox. Put one in the server's command",
    "omit_tools_from": "the gateway shows all clients the same tools. Use disabled_tools",
}
_ASKS_FOR_NOTHING = ("local", "auto", "approve")

_Transport = Literal[
    "stdio", "local", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"
]


class _Lenient(BaseModel):
    """Clients add keys of their own, so unknown ones pass."""

    model_config = ConfigDict(strict=True)


class Server(_Lenient):
    type: _Transport | None = Field(
        None, validation_alias=AliasChoices("type", "transport", "transportType")
    )
    command: str | None = None
    args: list[str | int] = []
    env: dict[str, Json] = {}
    env_vars: list[str] = []
    env_file: str | None = Field(None, validation_alias="envFile")
    cwd: str | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str | None = None
    disabled: bool = False
    enabled: bool = True
    required: bool = False
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    tool_timeout_sec: Span | None = None
    startup_timeout_sec: Span | None = None
    startup_timeout_ms: Span | None = None
    including: dict[str, list[str]] = {}  # each list by its key
    excluding: dict[str, list[str]] = {}
    onceward: own_settings.OfServer = own_settings.OfServer()

    @model_validator(mode="before")
    @classmethod
    def _what_counts(cls, given: Json) -> Json:
        if not isinstance(given, dict):
            return given
        if given.get("disabled") is True or given.get("enabled") is False:
            return {"disabled": True}
        given = {key: value for key, value in given.items() if value is not None}
        if len(given) > MOST_KEYS:
            raise ValueError(f"it has more settings than the limit of {MOST_KEYS}")
        _require_spelling(given)
        _require_enforceable(given)
        if isinstance(tools := given.get("tools"), dict):  # Codex's settings for each tool
            del given["tools"]
            for settings in tools.values():
                _require_enforceable(object_at(settings))
        if isinstance(nested := given.get("command"), dict):  # as Zed used to write it
            given |= {key: nested[key] for key in ("args", "env") if nested.get(key)}
            given["command"] = nested.get("path")
        if isinstance(passed := given.get("env_vars"), list):
            given["env_vars"] = [_name_of_variable(variable) for variable in passed]
        for field, keys in (("including", _INCLUDING), ("excluding", _EXCLUDING)):
            given[field] = {key: given[key] for key in keys if key in given}
        return given


_KEYS = {
    *(Server.model_fields.keys() - {"env_file", "including", "excluding"}),
    *("transport", "transportType", "envFile", "serverUrl", "httpUrl", *_INCLUDING, *_EXCLUDING),
}


def _require_spelling(server: dict[str, Json]) -> None:
    for key in server:
        # People put _ or // before a key to switch it off.
        if key[:1].isalpha() and key not in _KEYS and key not in _UNENFORCEABLE:
            meant = near_miss(key, _KEYS, 0.85)
            if meant and meant not in server:
                raise ValueError(f"{shorten(key)!r} would be ignored. Write {meant!r}")


def _require_enforceable(settings: dict[str, Json]) -> None:
    for key, why in _UNENFORCEABLE.items():
        value = settings.get(key)
        off = isinstance(value, dict) and value.get("enabled") is False
        if value and not off and value not in _ASKS_FOR_NOTHING:
            raise ValueError(f"{key} cannot be enforced: {why}")


def _name_of_variable(variable: Json) -> Json:
    if not isinstance(variable, dict):
        return variable
    if variable.get("source", "local") != "local":
        raise ValueError(f"a source in env_vars cannot be enforced: {_HERE}")
    return variable.get("name")


_Servers = RootModel[dict[str, Server]]


def _either(*places: str) -> AliasChoices:
    return AliasChoices(*(AliasPath(*place.split(".")) for place in places))


class _Overall(_Lenient):
    """What a file says of all its servers."""

    allowed: list[str] | None = Field(
        None, validation_alias=_either("mcp.allowed", "allowMCPServers")
    )
    excluded: list[str] = Field([], validation_alias=_either("mcp.excluded", "excludeMCPServers"))
    disabled: list[str] = Field([], validation_alias="disabledMcpServers")
    without: list[str] = Field([], validation_alias=_either("tools.exclude", "excludeTools"))
    timeout: Span | None = Field(None, validation_alias="context_server_timeout")
    onceward: own_settings.OfFile = own_settings.OfFile()


class Settings(NamedTuple):
    servers: dict[str, Server]  # those that are switched on
    several: bool  # counting the others too
    rules: own_settings.OfFile
    without: list[str]  # tools of any server, or of the client itself
    timeout: float | None  # for a server that has none
    timeout_unit: float | None  # in seconds, if the file shows whose it is
    variables: re.Pattern[str]


def read(path: Path) -> Settings:
    document, where = syntax.read_settings(path), str(path)
    if not isinstance(document, dict):
        raise Invalid(f"{path}, at the top: it must be an object.")
    section, given = _section(document, where)
    # Claude Code keeps each project's own servers, and its switches, under the project's folder.
    project = object_at(document, "projects", os.getcwd())
    given = given | object_at(project, "mcpServers")
    if not given and section is None:
        raise Invalid(f"{path} has no servers. They go under one of {', '.join(_SECTIONS)}.")
    if len(given) > MOST_SERVERS:
        raise Invalid(f"{path} has more servers than the limit of {MOST_SERVERS}.")
    section = section or _SECTIONS[0]
    own_settings.require_in_place(document, given, where)
    switches = {key: project[key] for key in ("disabledMcpServers",) if key in project}
    overall = files.validated(_Overall, _only_known(document) | switches, where)
    on = _switched_on(given, overall, where)
    servers = files.validated(_Servers, {key: given[key] for key in on}, where, section).root
    enabled = {key: server for key, server in servers.items() if not server.disabled}

    gemini = Path(os.path.abspath(path)).parent.name == _GEMINI
    seconds = path.name in _IN_SECONDS or section in _IN_SECONDS
    unit = 1.0 if seconds else 0.001 if gemini else None
    forms = variables.BARE_TOO if gemini else variables.USUAL
    if section in (_CODEX, _ZED):
        forms = variables.NONE
    return Settings(
        enabled, len(given) > 1, overall.onceward, overall.without, overall.timeout, unit, forms
    )


def _only_known(document: dict[str, Json]) -> dict[str, Json]:
    """The rest of a client's settings can be large, and need not be looked at."""
    known = ("mcp", "allowMCPServers", "excludeMCPServers", "tools", "excludeTools", "onceward")
    return {key: document[key] for key in (*known, "context_server_timeout") if key in document}


def _section(document: dict[str, Json], where: str) -> tuple[str | None, dict[str, Json]]:
    found: dict[str, dict[str, Json]] = {}
    for section in _SECTIONS:
        *above, last = section.split(".")
        servers = object_at(document, *above).get(last)
        if isinstance(servers, dict):
            found[section] = servers
        elif servers is not None and not found:
            raise Invalid(f"{where}, at {section}: it must be an object.")
    first = next(iter(found), None)
    first = next((section for section, servers in found.items() if servers), first)
    for section, servers in found.items():
        if servers and first and servers != found[first]:
            raise Invalid(f"{where} has servers under both {first} and {section}. Keep one.")
    return first, found[first] if first else {}


def _switched_on(servers: dict[str, Json], overall: _Overall, where: str) -> list[str]:
    """A list may also name the servers of other files, so only a near miss is a mistake."""
    off = {*overall.excluded, *overall.disabled}
    named = off | set(overall.allowed or ())
    if len(named) > MOST_SERVERS:
        raise Invalid(f"{where} switches more servers than the limit of {MOST_SERVERS}.")
    for name in sorted(named - servers.keys()):
        if meant := near_miss(name, servers.keys() - named, 0.85):
            raise Invalid(f"{where} has no server {shorten(name)!r}. Write {shorten(meant)!r}.")
    allowed = servers.keys() if overall.allowed is None else overall.allowed
    return [key for key in servers if key in allowed and key not in off]


def timeout_of(server: Server, settings: Settings) -> float | None:
    """Clients give `timeout` in seconds, up to an hour, or in milliseconds, from a second."""
    if server.tool_timeout_sec or server.timeout is None:
        return server.tool_timeout_sec or settings.timeout
    if settings.timeout_unit is None and 1000 <= server.timeout <= 3600:
        raise Invalid(
            f"Its timeout of {server.timeout:g} could be seconds or milliseconds. "
            'Give it in seconds, as "onceward": {"timeout": N}.'
        )
    return server.timeout * (settings.timeout_unit or (1 if server.timeout < 1000 else 0.001))
