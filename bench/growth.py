"""Workflows, `verify` and `export` on a ledger that holds a million effects."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
import uuid
from argparse import Namespace, _ArgumentGroup
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from rich.console import Group
from rich.table import Table

import onceward as ow
from bench.harness import Report, create_ledger
from bench.workflows import BUSY, on_onceward
from bench.workflows.contender import STEPS, expect
from bench.workflows.rounds import interleaved
from onceward._core.records.envelope import Envelope, Keyring
from onceward._core.records.identity import digest, is_workflow, workflow_stream
from onceward._core.safety.holds import moment
from onceward._ledger import keys
from onceward._ledger.embedded import Cluster
from onceward._ledger.payload import Payloads

TARGET = 0.8  # of the rate on an empty ledger
MOST_MIB = 200
MODEL = "model-order"
_EFFECT = re.compile("[0-9a-f]{32}")


def add_options(options: _ArgumentGroup) -> None:
    add = options.add_argument
    add("--effects", type=int, default=1_000_000, metavar="N", help="(default: 1000000)")


async def _run_model() -> None:
    app = ow.App(on_onceward.APP)
    book = on_onceward.declare(app, lambda _, order: order)
    async with app:
        await book(MODEL)


def _renamed(text: str, order: str) -> str:
    return _EFFECT.sub(lambda id: digest(id[0], order), text).replace(MODEL, order)


def _stream(model: str, order: str) -> str:
    if is_workflow(model):
        return workflow_stream(on_onceward.APP, f"book:{order}")
    return _renamed(model, order)


def _copies(
    model: list[Envelope], orders: list[str], keyring: Keyring, ledger_id: str
) -> Iterator[tuple[Any, ...]]:
    payloads = Payloads(keyring.payload_keys())
    bodies = [payloads.decrypted(record.payload).decode() for record in model]
    for order in orders:
        seal = ""
        for record, body in zip(model, bodies, strict=True):
            copy = record._replace(
                event_id=str(uuid.uuid4()),
                effect_id=_renamed(record.effect_id, order),
                destination=_stream(record.destination, order),
                payload=payloads.encode(json.loads(_renamed(body, order))),
            )
            seal = keyring.seal(copy[:9], copy.payload, seal if copy.log_id > 1 else ledger_id)
            yield *copy[:8], moment(copy.issued_at // 10**6), seal, copy.payload


def _fill(owner_url: str, settings: dict[str, str], workflows: int) -> None:
    """Runs one workflow, and seals copies of its records under other keys."""
    os.environ.update(settings)
    asyncio.run(_run_model())
    keyring = Keyring(keys.load(Path(settings["ONCEWARD_KEY_FILE"])))
    orders = [uuid.uuid4().hex[:16] for _ in range(workflows - 1)]
    fields = ", ".join(Envelope._fields)
    read = fields.replace("issued_at", "extract(epoch FROM issued_at)::bigint * 1000000")
    with psycopg.connect(owner_url, autocommit=True) as connection:
        [(ledger_id,)] = connection.execute("SELECT id::text FROM onceward.ledger")
        records = connection.execute(f"SELECT {read} FROM onceward.log ORDER BY 7, 3")
        model = [Envelope(*record) for record in records]
        columns = "head, opened_at, blocked, stream, app, label, code, state"
        cursor = connection.execute(f"SELECT {columns} FROM onceward.streams")
        rows = cursor.fetchall()
        with cursor.copy(f"COPY onceward.log ({fields}) FROM STDIN") as copy:
            for record in _copies(model, orders, keyring, ledger_id):
                copy.write_row(record)
        with cursor.copy(f"COPY onceward.streams ({columns}) FROM STDIN") as copy:
            for order in orders:
                for row in rows:
                    copy.write_row([*row[:3], _stream(row[3], order), *row[4:]])
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


def _command(name: str, settings: dict[str, str]) -> dict[str, float]:
    began, line = time.monotonic(), [sys.executable, "-m", "onceward", name]
    process = subprocess.Popen(line, env=os.environ | settings, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s+(\d+)", status))])
        time.sleep(0.1)
    expect(f"as the exit of {name}", process.returncode, 0)
    return {"seconds": time.monotonic() - began, "peak_mib": peak / 1024}


def run(cluster: Cluster, options: Namespace) -> Report:
    ledgers = {name: create_ledger(cluster, f"growth_{name}") for name in ("empty", "full")}
    print(f"growth: writing {options.effects:,} effects", file=sys.stderr)
    _fill(cluster.url(database="growth_full"), ledgers["full"], -(-options.effects // len(STEPS)))
    openers = {name: partial(on_onceward.contender, given) for name, given in ledgers.items()}
    results = asyncio.run(interleaved(cluster, openers, [BUSY, 1], options))

    title, misses = f"With {options.effects:,} effects in the ledger", []
    rates = Table("at once", "ledger", "workflows/s", "range", "WAL bytes", "ratio", title=title)
    for concurrency, by_name in results.items():
        for name, result in by_name.items():
            ratio = result.per_second / by_name["empty"].per_second
            numbers = f"{result.per_second:.0f}", result.range, f"{result.wal_bytes_each:,.0f}"
            rates.add_row(str(concurrency), name, *numbers, f"{ratio:.2f}")
            if ratio < TARGET:
                misses.append(
                    f"with {concurrency} at once, a full ledger has {ratio:.0%} of the rate"
                )

    commands, reads = {}, Table("command", "ledger", "seconds", "peak MiB")
    for command in ("verify", "export"):
        for name, settings in ledgers.items():
            taken = commands[f"{command} {name}"] = _command(command, settings)
            reads.add_row(command, name, *(f"{value:.0f}" for value in taken.values()))
            if taken["peak_mib"] > MOST_MIB:
                misses.append(f"{command} took {taken['peak_mib']:.0f} MiB on the {name} ledger")
    figures = {n: {name: asdict(r) for name, r in found.items()} for n, found in results.items()}
    return Report({"rates": figures, "commands": commands}, Group(rates, reads), misses)
