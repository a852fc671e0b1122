"""`--monitor`: the health, readiness and metrics of a command that keeps running."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Invalid
from . import terminal

if TYPE_CHECKING:
    from fastapi import FastAPI

    from .._app.host import Host
    from .._ops.monitoring.health import Health

Address = Annotated[
    str | None,
    typer.Option(
        "--monitor", metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz there."
    ),
]


@contextlib.contextmanager
def at(address: str, health: "Callable[[], Health | None]") -> Iterator[None]:
    found = re.fullmatch(r"(?:(\[[^]]+\]|[^:\s]+):)?([0-9]{1,5})", address.strip())
    if not found or int(found[2]) > 65535:
        raise Invalid("--monitor takes a port, such as 9471, or HOST:PORT, such as 0.0.0.0:9471.")
    from .._ops.monitoring import pages

    host = found[1] or "127.0.0.1"
    with pages.serving(host.strip("[]"), int(found[2]), health) as port:
        terminal.note(f"Monitoring on http://{host}:{port}")
        yield


@contextlib.contextmanager
def of_host(host: "Host", name: str, address: str | None) -> Iterator[None]:
    """For a host that has no app, whose gauges are those of the whole ledger."""
    from .._ops.monitoring.metrics import meter_of

    meter = meter_of(None)
    meter.watch(name, lambda: host.health)
    host.listen(meter)
    with contextlib.nullcontext() if address is None else at(address, lambda: host.health):
        yield


def mount(routes: "FastAPI", host: "Host", listener: socket.socket, proxied: bool) -> None:
    """Metrics name apps and tools, so they are left off a listener that others can reach."""
    from fastapi import Request, Response

    from .._ops.monitoring import pages

    def answer(request: Request) -> Response:
        body, status, media_type = pages.page(request.url.path, host.health)
        return Response(body, status, {"Cache-Control": "no-store"}, media_type)

    is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback and not proxied
    for path in pages.PATHS:
        if is_private or path != "/metrics":
            routes.add_route(path, answer, include_in_schema=False)
