"""`relay`: forwards messages to another site until it is told to stop."""

import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Invalid
from .._core.messaging.message import checked_destination
from . import ledger, logs, monitor, terminal
from .options import DatabaseUrl, secret_file

if TYPE_CHECKING:
    from .._web.relay.running import Outlet

commands = typer.Typer()

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@commands.command()
def relay(
    destinations: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DESTINATION...]", help="Whose messages to forward."),
    ] = None,
    holds: Annotated[
        bool, typer.Option("--holds", help="Post a webhook for each new hold in the ledger.")
    ] = False,
    to: Annotated[
        str | None, typer.Option(metavar="URL", help="The other site's `onceward serve`.")
    ] = None,
    credential: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=secret_file, help="From `onceward producers add` there."
        ),
    ] = None,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="Post Standard Webhooks there instead.")
    ] = None,
    secret_env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The variable with the webhooks' secret. Repeatable."),
    ] = None,
    tries: Annotated[
        int | None,
        typer.Option(min=1, max=1000, metavar="N", help="Before a hold: 10, or 300 for webhooks."),
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=30, metavar="SECONDS", help="For one request.")
    ] = 10,
    tls_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Trust only these authorities, in PEM.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A client certificate to show, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", callback=secret_file, help="Its private key.")
    ] = None,
    plaintext: Annotated[
        bool, typer.Option("--plaintext", help="Allow http:// to a host that is not loopback.")
    ] = False,
    address: monitor.Address = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Forward messages to another site, or as webhooks, until SIGINT or SIGTERM.

    A destination keeps its name at the far site. The credential is read again when it changes, so a
    new key needs no restart. No redirect is followed.

    It also frees expired claims. On a signal it lets the requests under way end, and gives its
    other messages back.
    """
    from .._web.relay import forwarding, tls
    from ..client import Client

    names = [checked_destination(name) for name in destinations or ()]
    if not (names or holds):
        raise Invalid("Name a destination to forward, or give --holds.")
    if holds and not webhook:
        raise Invalid("--holds needs --webhook with --secret-env.")
    if to and credential and not (webhook or secret_env):
        context = tls.context(to, tls_ca, tls_cert, tls_key)
        client = Client(to, credential, tls=context, plaintext=plaintext, patience=0)
        outlet = forwarding.outlet(client, tries, timeout)
    elif webhook and secret_env and not (to or credential):
        from .._web.relay import webhooks

        context = tls.context(webhook, tls_ca, tls_cert, tls_key)
        outlet = webhooks.outlet(webhook, secret_env, context, plaintext, tries, timeout)
    else:
        raise Invalid("Give either --to with --credential, or --webhook with --secret-env.")
    _run(database_url, names, holds, outlet, address)


def _run(
    url: str | None, destinations: list[str], holds: bool, outlet: "Outlet", address: str | None
) -> None:
    from .._app.host import Host
    from .._ops.monitoring import notices
    from .._ops.server import ServerSession
    from .._web.relay.running import Relay

    ours = [notices.destination(None)] if holds else []
    logs.to_stderr()
    host = Host("relay", ledger.chosen(url), True, ledger.LEASE, None, sends=False)

    def stop(*_: object) -> None:
        host.stop()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    try:
        with monitor.of_host(host, "relay", address) if address else contextlib.nullcontext():
            with ledger.plain_errors():
                Relay(host).start([*destinations, *ours], outlet).wait()
                if holds:
                    ServerSession(host).keep_notifying().wait()
            for number in _SIGNALS:
                signal.signal(number, stop)
            names = [*destinations, "notices of holds"] if holds else destinations
            terminal.say(f"Relaying {', '.join(names)}.")
            host.ended.result()
    finally:
        host.stop().result()
    if host.failure:
        raise host.failure
