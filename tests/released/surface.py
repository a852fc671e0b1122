"""All that is promised: the Python API, commands, settings, routes, metrics and migrations."""

import ast
import enum
import hashlib
import re
import typing
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import MagicMock

import typer
from prometheus_client import CollectorRegistry

import onceward
from onceward._cli import cli
from onceward._contracts.format import ContractFile
from onceward._core.isolation.profiles import PROFILES
from onceward._mcp.gateway import http as gateway
from onceward._mcp.gateway.writes import own
from onceward._ops.monitoring import metrics
from onceward._ops.monitoring import pages as monitor
from onceward._web.api import endpoints, webhooks
from onceward._web.console import pages as console
from onceward._web.console import render, signin
from onceward.kit import Barrier, Service

from . import FOLDER, python_api
from .snapshot import REQUIRED

SOURCE = Path(onceward.__file__).parent
SNAPSHOT = FOLDER / "surface.txt"


def describe():
    return {
        **python_api.describe(),
        **of_commands(cli),
        **of_routes(server()),
        **of_migrations(SOURCE),
        **dict(_other_routes()),
        **dict(_gateway_tools()),
        **dict(_contract_format()),
        **{name: [] for name in (*settings(SOURCE), *_names())},
    }


def of_commands(app):
    return dict(_of_command("command onceward", typer.main.get_command(app)))


def _of_command(name, command):
    yield name, []
    place = 0
    hints = typing.get_type_hints(command.callback) if command.callback else {}
    for parameter in command.params:
        traits = [REQUIRED] if parameter.required else []
        if parameter.multiple or parameter.nargs == -1:
            traits.append("repeats")
        if parameter.default not in (None, "") and parameter.default is not False:
            traits.append(f"default {getattr(parameter.default, 'value', parameter.default)}")
        traits += [f"choice {choice}" for choice in _choices(hints.get(parameter.name))]
        if parameter.param_type_name == "argument":
            place += 1
            yield f"{name} <{parameter.name}>", [f"position {place}", *traits]
            continue
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"{name} {flag}", ["switch" if parameter.is_flag else "takes a value", *traits]
    for word, inner in getattr(command, "commands", {}).items():
        yield from _of_command(f"{name} {word}", inner)


def _choices(kind):
    if isinstance(kind, enum.EnumType):
        return [member.value for member in kind]
    return [choice for inner in typing.get_args(kind) for choice in _choices(inner)]


def server():
    """The routes of `onceward serve`, with no ledger behind them."""
    routes = endpoints.build(site := MagicMock())
    webhooks.mount(routes, site, {})
    return routes


def of_routes(app):
    surface = {
        f"route {method} {route.path}": []
        for route in app.routes
        for method in route.methods - {"HEAD"}
    }
    for path, operations in app.openapi()["paths"].items():
        for method, operation in operations.items():
            name = f"route {method.upper()} {path}"
            if body := operation.get("requestBody"):
                surface |= _fields(name, _schema(body))
            for status, response in operation["responses"].items():
                fields = _schema(response).get("properties", {})
                codes = fields.get("error", {}).get("enum", ())
                surface[f"{name} ->{status}"] = [*codes] or [*fields]
    return surface


def _schema(body):
    return body["content"]["application/json"]["schema"]


def _fields(name, schema):
    """Those of a request, of each kind of request, and of the JSON inside its payload."""
    for kind in schema.get("anyOf", ()):
        if constant := kind.get("properties", {}).get("route_status", {}).get("const"):
            yield f"{name} ({constant})", []
            yield from _fields(f"{name} ({constant})", kind)
    for field, inner in schema.get("properties", {}).items():
        traits = [REQUIRED] if field in schema.get("required", ()) else []
        if not isinstance(default := inner.get("default"), dict | None):  # an object may grow
            traits.append(f"default {default!r}")
        yield f"{name} {field}", [*traits, *(f"choice {c}" for c in inner.get("enum", ()))]
        yield from _fields(f"{name} {field}", inner.get("contentSchema", inner))


def _other_routes():
    """Of the console only its pages: what its forms and its script ask for ships with them."""
    for page in (signin, *console.PAGES):
        for route in page.routes.routes:
            if "GET" in route.methods and route.path.count("/") == 1:
                yield f"route GET {render.ROOT}{route.path}", []
    for path in monitor.PATHS:
        yield f"route GET {path}", []
    service = Service(Barrier("shop", "dbname=none"), caller=lambda request: None)
    for route in service._front.routes.values():
        yield f"route of a kit service {min(route.methods)} {route.path}", []
    yield f"route of the gateway {gateway.PATH}", []


def _gateway_tools():
    for name, tool in own.definitions(workflows=True).items():
        yield f"gateway tool {name}", []
        yield from _fields(f"gateway tool {name}", tool["inputSchema"])


def _contract_format():
    schema = ContractFile.model_json_schema()
    for kind, fields in {"file": schema, **schema["$defs"]}.items():
        yield f"contract {kind}", []
        yield from _fields(f"contract {kind}", fields)


def settings(source):
    """Every environment variable that the source names."""
    trees = (ast.parse(file.read_bytes()) for file in source.rglob("*.py"))
    texts = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    return {f"setting {t}" for t in texts if re.fullmatch(r"(ONCEWARD|VAULT)_[A-Z_]+", str(t))}


def of_migrations(source):
    """A database never applies one a second time, so none may change."""
    return {
        f"migration {file.parent.parent.name.lstrip('_')} {file.name}": [
            "sha256 " + hashlib.sha256(file.read_text("utf-8").encode()).hexdigest()
        ]
        for file in source.glob("*/migrations/*.sql")
    }


def _names():
    package = distribution("onceward")
    yield from (f"extra {extra}" for extra in package.metadata.get_all("Provides-Extra"))
    yield from (f"entry point {point.group} {point.name}" for point in package.entry_points)
    plugin = package.entry_points.select(group="pytest11")["onceward"].load()
    yield from (f"fixture {name}" for name in vars(plugin) if name.startswith("onceward_"))
    yield from (f"profile {profile}" for profile in PROFILES)
    metrics.Meter(registry := CollectorRegistry())
    families = {family.name for family in registry.collect()}
    yield from (f"metric {name}" for name in families | {f"onceward_{g}" for g in metrics._GAUGES})
