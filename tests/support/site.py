"""A real `onceward serve`, and producers to use it."""

import asyncio
import contextlib
import json
import subprocess
import sys

from onceward._app.host import Host
from onceward._bus.producers import Producers


@contextlib.contextmanager
def serving(ledger, *options):
    """The server's process, with its `url`. It must stop cleanly."""
    command = [sys.executable, "-m", "onceward", "serve", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, env=ledger.env, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Listening on "), line
            process.url = line.split()[-1]
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextlib.contextmanager
def operating(ledger):
    """A host whose `bus` can be used through `host.wait`."""
    host = Host("operator", ledger.url, False, 10, None)
    try:
        host.wait(lambda _: asyncio.sleep(0))
        yield host
    finally:
        host.stop().result()


def saved(credential, path):
    path.touch(0o600)
    path.write_text(json.dumps(credential.written()))
    return path


def add_producer(host, path, name, sends_to=(), reads=()):
    """Writes its credential to `path`, and returns that."""
    return saved(Producers(host).add(name, sends_to, reads, "ada").wait(), path)
