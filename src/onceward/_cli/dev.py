"""`dev`: a server on this machine, with a credential for a remote app."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from .. import _settings
from .._core.errors import Error, Invalid
from .._core.messaging.wire import Credential
from .._files import durable
from . import ledger, serve, terminal
from .options import decider
from .producers import Read, SendTo
from .servers import COMMAND, WithCommand

commands = typer.Typer()

PRODUCER = "dev"


@commands.command(cls=WithCommand, options_metavar="[OPTIONS] [-- COMMAND]")
def dev(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="By default 8471, or a free one for a COMMAND."),
    ] = None,
    send_to: SendTo = None,
    read: Read = None,
) -> None:
    """Serve on the embedded database, with a credential for a remote app.

    It runs COMMAND with ONCEWARD_URL and ONCEWARD_CREDENTIAL set, and exits as that does. With
    none it prints the two, and serves until SIGINT or SIGTERM.

    The credential is that of the producer `dev`, which gains the rights that you name.
    """
    serve.require_extra("dev")
    if _settings.database_url():
        raise Invalid(
            "ONCEWARD_DATABASE_URL is set, and `dev` is only for the embedded database. Unset it, "
            "or use `onceward producers add` and `onceward serve`."
        )
    command = context.meta[COMMAND]
    credential = _credential(send_to or [], read or [])
    with _server((0 if command else 8471) if port is None else port) as (server, url):
        settings = {"ONCEWARD_URL": url, "ONCEWARD_CREDENTIAL": str(credential)}
        if not command:
            for name, value in settings.items():
                terminal.say(f"export {name}={shlex.quote(value)}")
            sys.stdout.flush()
        code = _await(_start(command, os.environ | settings) if command else server)
    raise typer.Exit(code)


def _credential(send_to: list[str], read: list[str]) -> Path:
    from .._bus.producers import Producers

    path, by = _settings.home() / f"{PRODUCER}.json", decider(None)
    with contextlib.redirect_stderr(None), ledger.operator(None) as host:  # the server says where
        producers = Producers(host)
        known = next((one for one in producers.all().wait() if one.name == PRODUCER), None)
        if known is None:
            issued = producers.add(PRODUCER, send_to, read, by).wait()
        else:
            if {*send_to} - {*known.sends_to} or {*read} - {*known.reads}:
                rights = [*known.sends_to, *send_to], [*known.reads, *read]
                producers.allow(PRODUCER, *rights, by).wait()
            with contextlib.suppress(OSError, Invalid):
                kept = Credential.read(path.read_bytes())
                if kept.ledger == host.ledger.id and not known.objection(kept.key_version):
                    return path
            issued = producers.rotate(PRODUCER, by).wait()
    with durable.writing(path, private=True) as file:
        file.write(json.dumps(issued.written(), indent=2).encode() + b"\n")
    return path


@contextlib.contextmanager
def _server(port: int) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """In a group of its own, so that Ctrl-C lets the command end its work first."""
    command = [sys.executable, "-m", "onceward", "serve", "--port", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0)
    try:
        if not (line := server.stdout.readline() if server.stdout else ""):
            raise Error("The server did not start.")
        yield server, line.split()[-1]
    finally:
        server.terminate()
        server.wait()


def _start(command: list[str], environment: dict[str, str]) -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen(command, env=environment, text=True)
    except OSError as error:
        raise Invalid(f"Cannot run {command[0]}: {error.strerror}.") from None


def _await(process: "subprocess.Popen[str]") -> int:
    """Passes on what asks it to end, unless the terminal has told it too."""
    is_apart = os.getpgid(process.pid) != os.getpgrp()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: process.terminate())
    signal.signal(signal.SIGINT, lambda *_: process.terminate() if is_apart else None)
    code = process.wait()
    return 128 - code if code < 0 else code
