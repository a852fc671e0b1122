"""Runs the `onceward` command as a real process."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from support import forked
from support.shop import Provider, tool

ONCEWARD = str(Path(sys.executable).with_name("onceward"))
HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \u202e\r\nforged"


async def run(*arguments, exits=0, **options):
    """Runs on a thread, as the tools of the test's own app need its loop meanwhile."""
    if options.keys() <= {"input"}:
        done = await asyncio.to_thread(forked.run, arguments, **options)
    else:
        done = await asyncio.to_thread(
            subprocess.run, [ONCEWARD, *arguments], capture_output=True, text=True, **options
        )
    assert done.returncode == exits, done
    assert "Traceback" not in done.stderr
    return done


async def report(*arguments, **options):
    return json.loads((await run(*arguments, "--json", **options)).stdout)


async def refusal(*arguments, **options):
    done = await run(*arguments, exits=1, **options)
    assert done.stdout == ""
    (message,) = done.stderr.splitlines()
    return message


class Shop:
    """Reserves and then mails. The mail's provider is a black box with these faults."""

    def __init__(self, app, *faults):
        self.releases, self.mails = Provider(), Provider(*faults)
        reserve = tool(app, "reserve", Provider(), undo=self.releases, lookup=True, settles_in=1)
        self.mail = tool(app, "mail", self.mails)

        @app.workflow(key="order")
        async def book(order: str, regret: bool = False) -> dict:
            await reserve(order)
            receipt = await self.mail(order)
            if regret:
                raise ValueError("changed my mind")
            return receipt

        self.book = book


def spoil(ledger, stream, *log_ids):
    ledger.sql(
        "UPDATE onceward.log SET payload = payload || ' ' "
        "WHERE destination = %s AND log_id = ANY (%s)",
        [stream, list(log_ids)],
    )
