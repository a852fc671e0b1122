"""`serve`: the console, and the HTTP API for agents that have no access to the database."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from .._core.errors import Invalid, Misconfigured
from .._core.messaging.pair import Address
from .._extras import install_command
from . import ledger, logs, monitor, terminal
from .options import DatabaseUrl, secret_file

commands = typer.Typer()


@commands.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8471,
    rate: Annotated[
        int, typer.Option(min=1, max=10**9, help="Requests a second for each producer.")
    ] = 500,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate chain, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", callback=secret_file, help="Its private key.")
    ] = None,
    tls_client_ca: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Admit only clients with a certificate from this CA."),
    ] = None,
    behind_proxy: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A proxy at this address or network ends TLS."),
    ] = None,
    webhooks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Take in the webhooks of the sources in this TOML file."),
    ] = None,
    sites_listen: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Listen for paired sites here, and not at --at."),
    ] = None,
    address: monitor.Address = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Serve the bus and the console over HTTP until SIGINT or SIGTERM.

    The TLS files are read once, at the start, and the key must have no password. With
    --tls-client-ca a client still needs its credential, and providers' webhooks are shut out too.

    With --behind-proxy, that proxy's X-Forwarded-For is believed. Other addresses can still
    connect, unless your network bars them. Let the proxy pass bodies of 4 MiB.

    It relays to and from the sites that `onceward sites` has paired, on a port of their own.

    It also frees expired claims. On a signal it stops listening, gives the requests under way 10
    seconds, and exits with 0.
    """
    require_extra("serve")
    from .._app.host import Host
    from .._bus.webhooks.config import load
    from .._remote.sessions import Sessions
    from .._web.api import endpoints, running
    from .._web.api.site import Site
    from .._web.api.sites import Pairs
    from .._web.api.webhooks import mount
    from .._web.console import pages

    if not tls_cert and (tls_key or tls_client_ca):
        raise Invalid("--tls-key and --tls-client-ca need --tls-cert.")
    if tls := running.Tls(tls_cert, tls_key, tls_client_ca) if tls_cert else None:
        tls.check()
    if behind_proxy is not None:
        _require_network(behind_proxy)
    listen = None if sites_listen is None else Address.read(sites_listen, listens=True)
    sources = load(webhooks) if webhooks else {}
    logs.to_stderr()

    protected = bool(tls or behind_proxy)
    with running.bound(host, port, protected) as listener:
        runtime = Host("server", ledger.chosen(database_url), True, ledger.LEASE, None)
        try:
            with ledger.plain_errors():
                site = Site(runtime, rate)
            routes = endpoints.build(site)
            Sessions(site).mount(routes)
            site.parts.append(Pairs(site, listen).running())
            monitor.mount(routes, runtime, listener, proxied=bool(behind_proxy))
            pages.mount(routes, site, listener, protected)
            if sources:
                mount(routes, site, sources)
            with monitor.of_host(runtime, "server", address):
                running.run(site, routes, listener, tls, behind_proxy, _announce)
        finally:
            runtime.stop().result()


def require_extra(command: str) -> None:
    needed = (
        "fastapi",
        "jinja2",
        "prometheus_client",
        "python_multipart",
        "standardwebhooks",
        "uvicorn",
    )
    if not all(map(find_spec, needed)):
        raise Misconfigured(f"`onceward {command}` needs an extra: {install_command('server')}")


def _announce(url: str) -> None:
    terminal.say(f"Listening on {url}")
    terminal.note(f"The console is at {url}/console/")


def _require_network(text: str) -> None:
    from ipaddress import ip_network

    try:
        ip_network(text)
    except ValueError as error:
        raise Invalid(f"--behind-proxy takes the proxy's address or network: {error}.") from None
