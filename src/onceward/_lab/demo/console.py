"""The console on a ledger of its own, with a provider and a live worker. Nothing of it stays."""

import asyncio
import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from ... import _settings
from ..._app import connect
from ..._app.app import App
from ..._app.host import Host
from ..._web.api import endpoints, running
from ..._web.api.site import Site
from ..._web.console import operators, pages, render
from . import client, office, shop
from .provider import Entry, Provider, serving

OPERATOR = "demo"
RATE = 500

Ready = Callable[[str, str, list[Entry]], None]  # gets the URL, the password and what has happened


def run(ready: Ready) -> None:
    """Serves until SIGINT or SIGTERM."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        listener = stack.enter_context(running.bound("127.0.0.1", 0, protected=False))
        _move_to(stack.enter_context(tempfile.TemporaryDirectory(prefix="onceward-demo-")))
        url = stack.enter_context(connect.database(None, embedded=True))
        provider = Provider(office.PLAN)
        stack.enter_context(_working(url, stack.enter_context(serving(provider))))
        host = Host("server", url, False, shop.LEASE, None)
        stack.callback(lambda: host.stop().result())
        site = Site(host, RATE)
        password = operators.add(_settings.operator_path(), OPERATOR, "operator") or ""
        routes = endpoints.build(site)
        pages.mount(routes, site, listener, protected=False)

        def announce(origin: str) -> None:
            ready(origin + render.url("/"), password, provider.records())

        running.run(site, routes, listener, None, None, announce)


def _move_to(home: str) -> None:
    """So that it reaches neither the user's ledger, nor their key, nor their operators."""
    for name in [name for name in os.environ if name.startswith("ONCEWARD_")]:
        del os.environ[name]
    os.environ["ONCEWARD_HOME"] = home


@contextlib.contextmanager
def _working(database_url: str, provider_url: str) -> Iterator[None]:
    """A worker on a thread of its own. Entering waits until there is work for a person."""
    filled: Future[None] = Future()
    stop = threading.Event()

    async def work() -> None:
        async with client.connect(provider_url) as http:
            app = App("shop", database_url=database_url, lease=shop.LEASE)
            workflows = office.declare(app, http)
            async with app:
                await office.fill(workflows)
                filled.set_result(None)
                booking = asyncio.create_task(office.keep_booking(workflows))
                await asyncio.to_thread(stop.wait)
                booking.cancel()

    def main() -> None:
        try:
            asyncio.run(work())
        except Exception as error:
            if filled.done():
                raise
            filled.set_exception(error)

    (thread := threading.Thread(target=main, daemon=True)).start()
    try:
        filled.result()
        yield
    finally:
        stop.set()
        thread.join()
