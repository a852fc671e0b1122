"""Versions of one app, each in a worker of its own, and the commands that their holds print."""

import asyncio
import contextlib
import re
import shlex

import onceward as ow

from . import forked
from .waiting import until


@contextlib.asynccontextmanager
async def deployed(declare, *args, **kwargs):
    """Gives the app and what `declare` returns for it."""
    app = ow.App("shop", lease=2)
    declared = declare(app, *args, **kwargs)
    async with app:
        yield app, declared


async def hold_of(app, kind):
    async def found():
        return [hold for hold in await app.holds() if hold.kind == kind]

    (hold,) = await until(found)
    return hold


async def as_printed(hold, words, input=""):
    """Runs the command in the hold's action that has these words in it."""
    (command,) = [c for c in re.findall(r"`(onceward [^`]+)`", hold.action) if words in c]
    return await command_line(*shlex.split(command)[1:], input=input)


async def command_line(*words, input="", exits=0):
    done = await asyncio.to_thread(forked.run, words, input=input)
    assert done.returncode == exits, done
    return done.stdout


async def unchecked(app, decide):
    """Records a person's word as a process does that knows nothing of the tool's types."""

    async def record(worker):
        await decide(worker.decisions)
        worker.hurry()

    await app._host().ask(record)
