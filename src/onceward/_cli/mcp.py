"""`mcp`: the gateway in front of MCP servers."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from .._core.errors import Invalid, Misconfigured
from .._extras import install_command
from . import ledger, logs, terminal
from .options import DatabaseUrl, secret_file
from .serve import _require_network

commands = typer.Typer()

HOST, PORT = "127.0.0.1", 8472


@commands.command(context_settings={"allow_interspersed_args": False})
def mcp(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Starts the server.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The servers, as a client's JSON or TOML.")
    ] = None,
    contracts: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="The contracts of the server's tools.")
    ] = None,
    server_id: Annotated[
        str | None,
        typer.Option("--id", metavar="NAME", help="Names the server, wherever it is started."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="When an unanswered write is unknown. By default 50."),
    ] = None,
    workflows: Annotated[
        bool, typer.Option("--workflows", help="Let the model begin, commit and abort workflows.")
    ] = False,
    workspace: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Give each workflow a private copy of the server's folder."
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="PROFILE", help="A profile that workflows must meet."),
    ] = None,
    replay_window: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="How long a repeat is a replay. By default 60."),
    ] = None,
    app: Annotated[
        str | None, typer.Option(metavar="NAME", help="The app in the ledger. By default mcp.")
    ] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve HTTP instead of stdio.")] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = HOST,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = PORT,
    tokens: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=secret_file, help="Clients' names and bearer tokens, in JSON."
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate chain, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", callback=secret_file, help="Its private key.")
    ] = None,
    behind_proxy: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The proxy that ends TLS.")
    ] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Front MCP servers, and keep retries from making a write twice.

    --contracts takes your own file, or the name of a shipped one. --require can be repeated, and
    --id has at most 60 characters. A write that passes --timeout is not cancelled, and a late reply
    settles it. Only MCP goes to stdout: the gateway's notes and the servers' own go to stderr.

    At the end of its input, or on SIGINT, SIGTERM or SIGHUP, it takes no more calls, waits for the
    writes under way, stops its servers and exits with 0. A further SIGINT or SIGTERM ends it at
    once. A server is stopped by the end of its input. After 2 seconds its process group gets
    SIGTERM, and after 2 more SIGKILL, even if the gateway has been killed.
    """
    extras, needed = (["mcp", "server"], ["fastapi"]) if http else (["mcp"], [])
    if not all(map(find_spec, ("mcp", "jmespath", "dotenv", *needed))):
        raise Misconfigured(f"`onceward mcp` needs an extra: {install_command(*extras)}")
    from .._mcp.config import loading as configuration

    settings = _given(contracts=contracts, id=server_id, timeout=timeout, workspace=workspace)
    if not http and (tokens or tls_cert or tls_key or behind_proxy or (host, port) != (HOST, PORT)):
        raise Invalid("--host, --port, --tokens, --tls-* and --behind-proxy need --http.")
    if command and not config:
        entries, from_file = [configuration.from_command(command, settings)], dict[str, object]()
    elif command or not config:
        raise Invalid("Give either --config FILE, or -- and the command that starts a server.")
    elif settings:
        raise Invalid(f'With --config, --{min(settings)} goes in a server\'s "onceward" object.')
    else:
        entries, from_file = configuration.from_file(config)
    if any(entry.workspace for entry in entries):
        _prepare_for_workspaces()
        workflows = True
    flags = _given(
        app=app, replay_window=replay_window, workflows=workflows or None, require=require or None
    )
    rules = configuration.rules(from_file | flags, "The command line")

    import asyncio

    from .._mcp.gateway import running

    serve: running.Serve
    if http:
        from .._mcp.gateway.http import Site, read_tokens
        from .._web.api.running import Tls, bound

        if tls_key and not tls_cert:
            raise Invalid("--tls-key needs --tls-cert.")
        if tls := Tls(tls_cert, tls_key, None) if tls_cert else None:
            tls.check()
        if behind_proxy is not None:
            _require_network(behind_proxy)
        names = read_tokens(tokens)
        listener = bound(host, port, protected=bool(tls or behind_proxy))
        serve = Site(listener, tls, behind_proxy, names, _announce).serve
    else:
        from .._mcp.gateway.stdio import Pipes

        serve = Pipes().serve
    logs.to_stderr(edit=_briefly)
    with ledger.plain_errors():
        asyncio.run(running.run(entries, rules, ledger.chosen(database_url), serve, shared=http))


def _prepare_for_workspaces() -> None:
    from .._workspace import sandbox

    if not find_spec("pygit2"):
        raise Misconfigured(f"A workspace needs an extra: {install_command('workspace')}")
    if why := sandbox.why_not():
        terminal.note(
            f"Absolute paths are not contained, as {why}. Only those in a call's arguments lead "
            "into the workspace, and not those in a hook or a script."
        )


def _given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _announce(url: str) -> None:
    terminal.note(f"Listening on {url}")


def _briefly(record: logging.LogRecord) -> bool:
    """The SDK logs a traceback for whatever a peer gets wrong."""
    if record.name.startswith("mcp.client") and record.exc_info:
        record.exc_info = None
    return True
