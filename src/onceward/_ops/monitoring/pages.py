"""/healthz, /readyz and /metrics, and a port that serves nothing else."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from prometheus_client import REGISTRY, generate_latest

from ..._core.errors import Misconfigured
from .health import NOT_RUNNING, Health

PATHS = ("/healthz", "/readyz", "/metrics")
TEXT = "text/plain; charset=utf-8"
METRICS = "text/plain; version=0.0.4; charset=utf-8"


class Page(NamedTuple):
    body: bytes
    status: int = 200
    media_type: str = TEXT


def page(path: str, health: Health | None) -> Page:
    """/metrics may wait for the database for a few seconds."""
    if path == "/metrics":
        return Page(generate_latest(REGISTRY), media_type=METRICS)
    if path == "/healthz":
        why = health.why_unhealthy() if health else None
    elif path == "/readyz":
        why = health.why_not_ready() if health else NOT_RUNNING
    else:
        return Page(f"There are only {', '.join(PATHS)}.\n".encode(), 404)
    return Page(f"{why}\n".encode(), 503) if why else Page(b"ok\n")


@contextlib.contextmanager
def serving(host: str, port: int, health: Callable[[], Health | None]) -> Iterator[int]:
    """On threads of its own, so that it answers however busy the tools are. Gives the port."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            body, status, media_type = page(self.path.partition("?")[0], health())
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Content-Length", str(len(body)))
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError, UnicodeError) as error:
        raise Misconfigured(f"Cannot listen on {host} port {port}: {error}.") from None
    with server:
        name = "onceward-monitor"
        threading.Thread(target=server.serve_forever, args=(0.1,), name=name, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
