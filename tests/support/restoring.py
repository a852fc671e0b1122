"""A shop whose ledger is backed up, restored and replicated, and providers that forget nothing."""

import asyncio
import json
import subprocess

import psycopg

import onceward as ow
from onceward._ledger.embedded import Cluster
from support import forked
from support.shop import Provider

from .ledgers import ROLE

QUICK = {"timeout": 0.5, "settles_in": 0.1}


class Shop:
    """Charges and refunds can be looked up by id. Mail is a black box."""

    def __init__(self):
        self.charges, self.refunds, self.mails = Provider(), Provider(), Provider()
        self.failing = set()  # orders whose workflow raises after its charge
        self.stalled = set()  # orders whose workflow does not get past its charge

    def app(self, url=None, *, find_refunds=True, lease=1, **charging):
        app = ow.App("shop", database_url=url, lease=lease)

        @app.tool(key="order", **QUICK | charging)
        async def charge(order: str) -> dict:
            return self.charges.send(order)

        @charge.undo(**QUICK)
        async def refund(result: dict, order: str) -> dict:
            return self.refunds.send(order)

        charge.lookup(lambda: self.charges.find())
        if find_refunds:
            refund.lookup(lambda result: self.refunds.find())

        @app.tool(key="order")
        async def mail(order: str) -> dict:
            return self.mails.send(order)

        @app.workflow(key="order")
        async def book(order: str, mails: bool = False) -> dict:
            receipt = await charge(order)
            while order in self.stalled:
                await asyncio.sleep(0.02)
            if order in self.failing:
                raise ValueError("sold out")
            if mails:
                await mail.on_commit(order)
            return receipt

        self.charge, self.mail, self.book = charge, mail, book
        return app


def copy(source, folder):
    """A server with a copy of another's disk, which is stopped meanwhile."""
    source.stop()
    folder.mkdir(mode=0o700)
    subprocess.run(["cp", "-a", source.data, folder], check=True)
    subprocess.run(["chown", f"--reference={source.folder}", folder], check=True)
    source.start()
    return Cluster(folder)


def sql(cluster, statement):
    with psycopg.connect(cluster.url(), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def either(first, second):
    hosts = f"{first.socket_path.parent},{second.socket_path.parent}"
    return f"postgresql://{ROLE}@/postgres?host={hosts}&port={first.socket_path.suffix[1:]}"


def dump(ledger):
    return subprocess.check_output([ledger.cluster.bindir / "pg_dump", "-Fc", ledger.owner_url])


def restore(ledger, backup):
    """As docs/restore.md has it."""
    program = ledger.cluster.bindir / "pg_restore"
    options = ["--clean", "--if-exists", "--single-transaction", f"--dbname={ledger.owner_url}"]
    subprocess.run([program, *options], input=backup, check=True)


async def command(*arguments, exits=0):
    done = await asyncio.to_thread(forked.run, arguments)
    assert done.returncode == exits, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


async def brakes(app):
    return await app._host().ask(lambda worker: worker.watch.brakes())


async def cause(app):
    quarantine = (await brakes(app)).quarantine
    return quarantine and quarantine.cause
