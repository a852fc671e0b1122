"""Metrics, readiness and the log, as an operator reads them."""

import asyncio
import itertools
import logging
import socket

import psycopg
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support.running import WORKER, running
from support.stored import stream_of
from support.vault import moving, site, vault  # noqa: F401
from support.waiting import until

import onceward as ow
from onceward._cli import monitor
from onceward._ops.monitoring import figures, metrics

PASSWORD = "correct-horse-battery"
SERVE = ("-m", "onceward", "serve", "--port", 0)


def samples(text):
    return {
        (sample.name.removeprefix("onceward_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def a_days_work(app):
    """One order goes through, one is held, and one leaves residue. Gives the hold's id."""

    @app.tool(key="order", secret="password")
    async def charge(order: str, password: str) -> None:
        if order == "order-lost":
            raise ConnectionError(f"no reply to {password}")

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order, PASSWORD)
        if order == "order-late":
            raise ValueError("sold out")

    await book("order-fine")
    with pytest.raises(ow.Aborted):
        await book("order-late")
    with pytest.raises(ow.Held) as held:
        await book("order-lost")
    return held.value.effect_id


async def test_metrics_count_the_work_and_name_no_order(ledger):
    app, idle, registry = ow.App("shop"), ow.App("idle"), CollectorRegistry()
    for exported in (app, app, idle):
        exported.export_metrics(registry)
    async with app:
        id = await a_days_work(app)
        text = generate_latest(registry).decode()

    wanted = {
        ("attempts_total", "shop", "confirmed", "charge"): 2,
        ("attempts_total", "shop", "unknown", "charge"): 1,
        ("call_seconds_count", "shop", "charge"): 3,
        ("workflows_total", "shop", "committed", "book"): 1,
        ("workflows_total", "shop", "residue", "book"): 1,
        ("holds", "shop", "charge", "effect"): 1,
        ("holds", "shop", "charge", "residue"): 1,
        ("ready", "shop"): 1,
        ("ready", "idle"): 0,
    }
    found = samples(text)
    assert {name: found.get(name) for name in wanted} == wanted
    assert found["commit_seconds_count",] >= 9
    assert 0 < found["oldest_hold_seconds", "shop", "charge", "effect"] < 120
    assert not any(word in text for word in ("order-", PASSWORD, id))


async def test_a_late_reply_is_no_second_attempt_and_names_are_bounded(app, monkeypatch, tmp_path):
    monkeypatch.setattr(metrics, "MOST_NAMES", 1)
    monkeypatch.setattr(figures, "FRESH_FOR", 0)
    app.export_metrics(registry := CollectorRegistry())
    answer = tmp_path / "answer"

    def hang() -> None:
        asyncio.run(until(answer.exists))

    def read():
        return samples(generate_latest(registry).decode())

    for name in "abc":
        with pytest.raises(ow.Held):
            await asyncio.to_thread(app.tool(name=name, timeout=0.1, wait=0.2)(hang))
    assert sorted(n for name, n in read().items() if name[0] == "holds") == [1, 2]
    answer.touch()
    await until(lambda: read().get(("call_seconds_count", "(other)", "(other)")) == 2)

    assert {name[1:]: n for name, n in read().items() if name[0] == "attempts_total"} == {
        ("shop", "unknown", "a"): 1,
        ("(other)", "unknown", "(other)"): 2,
    }


async def test_a_paused_tool_shows_in_the_gauges_and_its_calls_are_told(app, monkeypatch):
    monkeypatch.setattr(figures, "FRESH_FOR", 0)
    app.export_metrics(registry := CollectorRegistry())
    app.on_hold((heard := []).append)

    @app.tool(key="order", pause_after=2, wait=0.2)
    async def mail(order: str) -> None:
        raise ConnectionError

    async def has_paused():
        with pytest.raises(ow.Held) as held:
            await mail(str(next(orders)))
        return held.value.kind == "paused"

    orders = itertools.count()
    await until(has_paused)
    await until(lambda: "paused" in {hold.kind for hold in heard})

    found = samples(generate_latest(registry).decode())
    assert found["paused", "shop", "mail"] == found["holds", "shop", "mail", "pause"] == 1
    assert found["quarantine",] == 0


async def test_the_log_has_a_line_for_all_that_needs_a_person(app, caplog):
    caplog.set_level(logging.INFO, "onceward")
    id = await a_days_work(app)
    await app.resolve(id, happened=True, by="ada")

    lines = [record for record in caplog.records if hasattr(record, "event")]
    assert [(r.event, r.levelname, r.app, r.tool, r.workflow_id) for r in lines] == [
        ("residue", "ERROR", "shop", "charge", stream_of("book:order-late")),
        ("unknown", "WARNING", "shop", "charge", stream_of("book:order-lost")),
        ("hold", "WARNING", "shop", "charge", stream_of("book:order-lost")),
        ("decision", "INFO", "shop", "charge", stream_of("book:order-lost")),
    ]
    assert [record.effect_id for record in lines[1:]] == [id] * 3
    assert "ada said that it happened" in caplog.text and "no reply to" not in caplog.text
    assert PASSWORD not in caplog.text


async def test_a_worker_is_not_ready_while_its_database_is_away(private_ledger, tmp_path):
    ledger = private_ledger
    with running(ledger, tmp_path, *WORKER, "--monitor", "127.0.0.1:0", LEASE="1") as worker:
        await until(lambda: worker.answers("/readyz", 200, "ok\n"))
        assert samples((await worker.get("/metrics"))[1])["ready", "courier"] == 1
        ledger.cluster.kill()
        await until(lambda: worker.answers("/readyz", 503, "The ledger's database is away.\n"))
        assert await worker.get("/healthz") == (200, "ok\n")
        assert samples((await worker.get("/metrics"))[1])["ready", "courier"] == 0
        await asyncio.to_thread(ledger.cluster.start)
        await until(lambda: worker.answers("/readyz", 200, "ok\n"))
        assert (await worker.get("/"))[0] == 404


async def test_a_worker_is_not_ready_without_its_lease(ledger):
    async with ow.App("shop", lease=0.3) as app:
        with psycopg.connect(ledger.owner_url) as blocker:
            blocker.execute("SELECT FROM onceward.leases FOR UPDATE")
            await until(lambda: app.why_not_ready() == "The worker does not hold its lease.")
        await until(lambda: app.why_not_ready() is None)


async def test_an_idle_worker_is_not_ready_while_its_vault_is_sealed(site, vault):  # noqa: F811
    app = ow.App("shop")
    assert app.why_not_ready() == "The worker is not running."
    async with app:
        assert app.why_not_ready() is None
        vault.seal()
        try:
            await until(lambda: app.why_not_ready() == "The vault is away.")
        finally:
            vault.unseal()
        await until(lambda: app.why_not_ready() is None)


async def test_serve_keeps_its_metrics_off_a_listener_that_others_reach(app, ledger, tmp_path):
    await a_days_work(app)
    public = ("--behind-proxy", "127.0.0.1", "--monitor", 0)
    with (
        running(ledger, tmp_path, *SERVE) as own,
        running(ledger, tmp_path, *SERVE, *public) as out,
    ):
        for server in (own, out):
            for path in ("/healthz", "/readyz"):
                assert await server.get(path, "Listening") == (200, "ok\n")
        assert (await out.get("/metrics", "Listening"))[0] == 404
        for _, text in (await own.get("/metrics", "Listening"), await out.get("/metrics")):
            assert samples(text)["holds", "shop", "charge", "effect"] == 1


def test_a_wrong_address_to_monitor_on_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        wrongs = dict.fromkeys(("", "http://127.0.0.1:9", "70000", "localhost"), "takes a port")
        wrongs[str(taken.getsockname()[1])] = "Cannot listen on 127.0.0.1"
        for address, cause in wrongs.items():
            with pytest.raises(ow.Error, match=cause), monitor.at(address, lambda: None):
                pass


async def test_a_hold_that_nobody_waits_for_puts_no_value_into_the_log(app, caplog):
    caplog.set_level("INFO", "onceward")

    @app.tool(key="order", wait=0.05)
    async def mail(order: str):
        raise ConnectionError("no way to ada@example.com")

    @app.workflow(key="order")
    async def book(order: str):
        await mail(order)

    await book.start("order-seven")
    await until(lambda: "Held (unknown)" in caplog.text)
    await until(lambda: not app._host()._worker._swept)
    assert "order-seven" not in caplog.text
    assert "ada@" not in caplog.text
