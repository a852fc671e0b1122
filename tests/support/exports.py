"""Faults for a provider with books, and the saving of its export."""

import contextlib
import os
import re
import time

import psycopg

import onceward as ow
from onceward import _settings
from support.stored import decrypted
from support.waiting import until


async def struck(books, call, *faults):
    books.faults += faults
    with contextlib.suppress(ow.Held):
        await call


async def save(file):
    """Once each attempt has ended. The ledger has only a bound, which reaches a little ahead."""
    with psycopg.connect(os.environ["ONCEWARD_DATABASE_URL"]) as connection:
        rows = connection.execute("SELECT payload FROM onceward.log").fetchall()
    rows = decrypted(rows, _settings.key_path())
    ends = re.findall(rb'"ended":([0-9.]+)', b"".join(payload for (payload,) in rows))
    await until(lambda: time.time() > max(map(float, ends)))
    os.utime(file, (time.time(),) * 2)
