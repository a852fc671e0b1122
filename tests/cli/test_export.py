"""The ledger's side of a history, joined to a provider's own records and checked."""

import asyncio
import json
import time
from collections import Counter, deque

import pytest
from typer.testing import CliRunner

import onceward as ow
from onceward._cli import cli
from onceward._lab.chaos.provider import Fault, Provider, Request, Terms
from onceward._lab.checker import check
from onceward._runtime.admin import scan


async def command(*arguments, exits=0, stdin=None):
    done = await asyncio.to_thread(
        CliRunner().invoke, cli, arguments, stdin, catch_exceptions=False
    )
    assert done.exit_code == exits, done.output
    return done


async def export(*arguments, exits=0):
    done = await command("export", *arguments, exits=exits)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


class Shop:
    """`faults` are spent one per request."""

    def __init__(self, app):
        self.provider = Provider(dict.fromkeys(("pay", "refund", "mail"), Terms()))
        self.faults = deque()

        @app.tool(key="order")
        async def pay(order: str) -> int:
            return self.send("pay", order)

        @pay.void
        async def void():
            return self.provider.void(time.time(), ow.current().effect_id).receipt or ow.ABSENT

        @pay.undo
        async def refund(result: int, order: str) -> int:
            return self.send("refund", order, result)

        @app.tool(key="order")
        async def mail(order: str) -> int:
            return self.send("mail", order)

        self.pay, self.mail = pay, mail

    def send(self, tool, order, undoes=None):
        request = Request(tool, ow.current().effect_id, order, undoes, order == "bad card")
        fault = self.faults.popleft() if self.faults else None
        answer = self.provider.send(time.time(), request, fault)
        if answer is None:
            raise TimeoutError
        if answer.status == "declined":
            raise ow.Refused("declined")
        return answer.receipt


async def regret(app, id, *tools, order):
    with pytest.raises(ValueError, match="regret"):
        async with app.begin(id):
            for tool in tools:
                await tool(order)
            raise ValueError("regret")


async def test_an_export_joins_the_providers_records(app, monkeypatch):
    monkeypatch.setattr(scan, "PAGE", 3)
    shop, regrets = Shop(app), [True, False]

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await shop.pay(order)
        if regrets.pop(0):
            raise ValueError("regret")
        with pytest.raises(ow.Refused):
            await shop.pay("bad card")
        await shop.mail.on_commit(order)

    shop.faults.append(Fault.REQUEST_LOST)
    await shop.pay("voided, then sent again")
    await shop.mail("a long key" * 100)
    with pytest.raises(ow.Refused):
        await shop.mail("bad card")
    with pytest.raises(ow.Aborted):
        await book("retried")
    await book.retry("retried")
    await regret(app, "sharer", shop.pay, order="retried")
    await regret(app, "leaves residue", shop.pay, shop.mail, order="residue")

    ours, said = await export()
    assert f"Exported {len(ours)} events" in said
    assert sum("sent_as" in event for event in ours) == 1
    assert max(len(json.dumps(event)) for event in ours) < 300
    kinds = Counter(event["event"] for event in ours)
    assert (kinds["commit"], kinds["abort"], kinds["compensate"]) == (3, 4, 2)

    both = ours + shop.provider.events
    report = check(both)
    assert set(report.verdicts.values()) == {"none", "not judged"}
    assert report.residue == [shop.provider.entries[-2].request.id]
    await command("check", "-", stdin="\n".join(map(json.dumps, both)))
    assert (check(ours).findings, check(ours).verdicts["A1"]) == ([], "cannot tell")

    # Neither a staged effect nor a call outside a workflow goes out before its decision.
    strict = check(both, "speculation-safe")
    assert [f.workflows for f in strict.findings if f.anomaly == "A5"].count(
        ["shop#2:book:retried"]
    ) == 1
    assert (strict.counts["A4"], strict.counts["A5"]) == (0, 4)
    assert check(both, "compensation-safe").counts["A4"] == 1

    # Had the provider lost its first charge, or made no refund, it would show.
    assert check(ours + shop.provider.events[:1] + shop.provider.events[2:]).counts["A2"] == 1
    assert check(event for event in both if event["event"] != "neutralize").counts["A4"] == 2


async def test_only_verified_streams_of_the_app_as_they_were_at_the_start(app, ledger, monkeypatch):
    shop = Shop(app)
    await shop.pay("1")
    await shop.pay("2")
    first, second = (entry.request.id for entry in shop.provider.entries)
    async with ow.App("other") as other:
        await Shop(other).pay("3")

    everything, _ = await export()
    assert len({event["effect"] for event in everything if "effect" in event}) == 3
    began = next(e["at"] for e in everything if e.get("effect") == second)

    async def before_the_second(self):
        return began - 1e-6

    with monkeypatch.context() as patch:
        patch.setattr(scan.Scan, "now", before_the_second)
        early, _ = await export()
    assert early == [event for event in everything if event["at"] < began]

    stream = f"effect:{first[:32]}"
    ledger.sql(
        "UPDATE onceward.log SET payload = payload || ' ' WHERE destination = %s AND log_id = 2",
        [stream],
    )
    ours, said = await export("--app", "shop", exits=1)
    assert {event["effect"] for event in ours if "effect" in event} == {second}
    assert f"Left out: record 2 of {stream}" in said
    assert (await export("--app", "other"))[0]
