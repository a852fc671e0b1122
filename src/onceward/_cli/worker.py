"""`worker`: runs an app until it is told to stop."""

import asyncio
import contextlib
import logging
import os
import signal
from typing import Annotated

import typer

from .._app.app import App
from . import logs, monitor, target

commands = typer.Typer()
log = logging.getLogger("onceward")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@commands.command()
def worker(
    app: Annotated[
        str, typer.Argument(metavar="MODULE:APP", help="Such as shop:app or path/to/shop.py:app.")
    ],
    database_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Takes the place of $ONCEWARD_DATABASE_URL for the app."),
    ] = None,
    address: monitor.Address = None,
) -> None:
    """Run an app's workflows until SIGINT or SIGTERM.

    It imports the app, from the working directory too, and runs its workflows, undos, lookups and
    inboxes. On a signal it lets calls in flight end. A second signal ends it at once, and leaves
    them unknown.

    The ledger is the app's own database_url=, else --database-url, else $ONCEWARD_DATABASE_URL,
    else the embedded database if the app has embedded=True.
    """
    if database_url:
        os.environ["ONCEWARD_DATABASE_URL"] = database_url
    loaded = target.load(app)
    # After the import, so that it does nothing if the app has set up logging itself.
    logs.to_stderr(others=logging.INFO)
    with contextlib.ExitStack() as stack:
        if address is not None:
            loaded.export_metrics()
            stack.enter_context(monitor.at(address, lambda: loaded._health))
        asyncio.run(_serve(loaded))


async def _serve(app: App) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        stop.set()
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _SIGNALS:
        loop.add_signal_handler(number, on_signal)
    async with app:
        log.info("The worker of %s is running.", app.name)
        await stop.wait()
        log.info("Stopping once calls in flight have ended. A second signal stops at once.")
    log.info("Stopped.")
