"""The booking example against localstripe and aiosmtpd, judged by their records."""

import asyncio
import itertools
import json
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from support.paths import ROOT, SUPPORT
from support.proxy import LOSSES, Exchange, Fault, Proxy, Seeded
from support.services import (
    DECLINED_CARD,
    GOOD_CARD,
    Mailbox,
    Stripe,
    booking_settings,
    localstripe,
    smtp_server,
)
from support.waiting import until

import onceward as ow

EXAMPLE = ROOT / "examples" / "booking"
WORKER = SUPPORT / "booking_worker.py"
SEED = int(os.environ.get("BOOKING_SEED", "1"))
# The proxy lands a delayed request one second late, which leaves a busy machine three to spare.
TIMING = {"BOOKING_TIMEOUT": "3", "BOOKING_SETTLES_IN": "4", "BOOKING_LEASE": "3"}

# What a booking is meant to come to, and the effects that it takes to get there.
SEATED, NO_TABLE, DECLINED = "seated", "no table", "declined"
EFFECTS = [(SEATED, "charge"), (DECLINED, "charge"), (NO_TABLE, "refund"), (SEATED, "mail")]


@pytest.fixture
async def stripe() -> AsyncIterator[Stripe]:
    async with localstripe() as service:
        yield service


@pytest.fixture
async def mailbox() -> AsyncIterator[Mailbox]:
    async with smtp_server() as service:
        yield service


@pytest.fixture
async def proxy() -> AsyncIterator[Proxy]:
    async with Proxy(lag=1) as service:
        yield service


@pytest.fixture
async def office(ledger) -> AsyncIterator[ow.App]:
    """The same app with none of its code: it can watch and decide, and cannot do the work."""
    async with ow.App("booking", database_url=ledger.url) as app:
        yield app


@dataclass(frozen=True)
class Booking:
    order: str
    customer: str
    email: str
    guests: int


class Restaurant:
    """Runs the example's processes, each behind listeners of its own that tell who sent what."""

    def __init__(self, env: dict[str, str], stripe: Stripe, mailbox: Mailbox, proxy: Proxy) -> None:
        self.env, self.stripe, self.mailbox, self.proxy = env, stripe, mailbox, proxy
        self.processes: dict[str, asyncio.subprocess.Process] = {}
        self.killed: set[str] = set()
        self._ready: list[str] = []
        self._names = (f"process-{number}" for number in itertools.count())

    async def booking(self, order: str, kind: str) -> Booking:
        customer = await self.stripe.customer(DECLINED_CARD if kind == DECLINED else GOOD_CARD)
        return Booking(order, customer, f"{order}@guest.example", 12 if kind == NO_TABLE else 2)

    async def run(self, booking: Booking) -> tuple[int, str]:
        """Make one booking from the command line, as the README does."""
        arguments = map(str, asdict(booking).values())
        name = await self._spawn(EXAMPLE / "booking.py", *arguments, stderr=asyncio.subprocess.PIPE)
        out, err = await self.processes[name].communicate()
        return self.processes[name].returncode, (out + err).decode()

    async def add_worker(self) -> None:
        name = await self._spawn(WORKER)
        await self._answers(name)

    async def start(self, booking: Booking) -> None:
        """Hand a booking to the next worker, and to another if that one dies before it answers."""
        while True:
            name = (await until(lambda: self._ready)).pop(0)
            if name not in self.killed:
                self.processes[name].stdin.write(json.dumps(asdict(booking)).encode() + b"\n")
                if await self._answers(name):
                    return

    def kill(self, name: str) -> None:
        self.killed.add(name)
        self.processes[name].kill()

    async def close(self) -> None:
        for process in self.processes.values():
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _answers(self, name: str) -> bool:
        if await self.processes[name].stdout.readline():
            self._ready.append(name)
            return True
        assert name in self.killed, f"{name} died by itself"
        return False

    async def _spawn(self, *arguments: str | Path, stderr: int | None = None) -> str:
        name = next(self._names)
        settings = booking_settings(
            await self.proxy.http(self.stripe.port, name),
            await self.proxy.smtp(self.mailbox.port, name),
        )
        self.processes[name] = await asyncio.create_subprocess_exec(
            sys.executable,
            *arguments,
            env={**self.env, **settings, **TIMING, "PYTHONPATH": str(EXAMPLE)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
        )
        return name


@pytest.fixture
async def restaurant(ledger, stripe, mailbox, proxy) -> AsyncIterator[Restaurant]:
    restaurant = Restaurant(ledger.env, stripe, mailbox, proxy)
    yield restaurant
    await restaurant.close()


async def test_a_booking_made_twice_is_charged_and_confirmed_once(restaurant, stripe, mailbox):
    booking = await restaurant.booking("7", SEATED)

    for _ in range(2):
        code, output = await restaurant.run(booking)
        assert code == 0, output
        assert "Booked the window table." in output

    assert [charge["amount"] for charge in await stripe.records("charges")] == [1800]
    assert [message["To"] for message in mailbox.messages] == ["7@guest.example"]


@pytest.mark.parametrize("command", ["RCPT", "MESSAGE"])
async def test_a_refused_mail_refunds_the_deposit(restaurant, stripe, proxy, office, command):
    proxy.plan = lambda exchange: Fault.REFUSE if exchange.verb == command else None

    code, output = await restaurant.run(await restaurant.booking("7", SEATED))

    assert code == 1
    assert "554 refused by the proxy" in output
    assert (await office.status("book:7")).state == "aborted"
    assert [charge["amount_refunded"] for charge in await stripe.records("charges")] == [1800]


async def test_a_mail_cut_off_before_its_final_dot_is_sent_again(restaurant, mailbox, proxy):
    cuts = {"EHLO": Fault.DROP_REQUEST, "RCPT": Fault.DROP_REPLY, "DATA": Fault.DROP_REPLY}
    proxy.plan = lambda exchange: cuts.pop(exchange.verb, None)

    code, output = await restaurant.run(await restaurant.booking("7", SEATED))

    assert code == 0, output
    assert not cuts
    assert len(mailbox.messages) == 1


async def test_a_refused_refund_is_reported_as_residue(restaurant, stripe, proxy, office):
    proxy.plan = lambda exchange: Fault.REFUSE if exchange.target == "/v1/refunds" else None

    code, output = await restaurant.run(await restaurant.booking("7", NO_TABLE))

    [charge] = await stripe.records("charges")
    assert (charge["paid"], charge["amount_refunded"]) == (True, 0)
    status = await office.status("book:7")
    assert status.state == "residue"
    assert [left.effect_id for left in status.residue] == [charge["metadata"]["effect_id"]]
    assert code == 1
    assert charge["metadata"]["effect_id"] in output


class Storm:
    """What happens to each of 100 bookings.

    Any request may meet a seeded fault. So that no seed can miss a case, some are also scripted:
    seven bookings get their worker killed, and the last sixteen, which start after the last kill,
    put each fault on each effect.
    """

    KILLS = (
        (SEATED, "charge", Fault.DELAY_REQUEST),
        (NO_TABLE, "refund", Fault.DELAY_REQUEST),
        (SEATED, "charge", Fault.DROP_REQUEST),
        (NO_TABLE, "refund", Fault.DROP_REQUEST),
        (NO_TABLE, "charge", Fault.DELAY_REQUEST),
        (SEATED, "mail", Fault.DELAY_REQUEST),
        (SEATED, "mail", Fault.DROP_REQUEST),
    )

    def __init__(self, restaurant: Restaurant) -> None:
        self.restaurant = restaurant
        self.orders = [f"order-{number:02}" for number in range(100)]
        mix = itertools.cycle([SEATED] * 7 + [NO_TABLE] * 2 + [DECLINED])
        self.kinds = dict(zip(self.orders, mix, strict=False))
        self.bookings: dict[str, Booking] = {}
        self.victims: dict[str, str] = {}  # order: the effect that its worker dies sending
        self.killed: dict[str, Exchange] = {}
        self.script: dict[tuple[str, str], Fault | None] = {}

        for order, (kind, effect, fault) in zip(self.orders[11:84:12], self.KILLS, strict=True):
            self._arrange(order, kind, effect, fault)
            self.victims[order] = effect
        cases = itertools.product(EFFECTS, LOSSES)
        for order, ((kind, effect), fault) in zip(self.orders[84:], cases, strict=True):
            self._arrange(order, kind, effect, fault)
            self.script[f"find {effect}", order] = fault
        self._seeded = Seeded(SEED, self.label, rate=0.2, script=self.script)

    def _arrange(self, order: str, kind: str, effect: str, fault: Fault) -> None:
        self.kinds[order] = kind
        self.script |= {(other, order): None for other in ("charge", "greeting", "mail")}
        self.script[effect, order] = fault

    def label(self, exchange: Exchange) -> tuple[str, str] | None:
        """What a request does, and for which order."""
        if exchange.verb in ("RCPT", "MESSAGE"):
            order = re.search(r"order-\d+", exchange.target)[0]
            return ("greeting" if exchange.verb == "RCPT" else "mail"), order
        if exchange.verb not in ("GET", "POST"):
            return None
        url = urlsplit(exchange.target)
        effect = url.path.removeprefix("/v1/").removesuffix("s")
        fields = {name: value for name, [value] in parse_qs(url.query).items()}
        if exchange.verb == "POST":
            return effect, parse_qs(exchange.body.decode())["metadata[order]"][0]
        if effect == "charge":
            [order] = (b.order for b in self.bookings.values() if b.customer == fields["customer"])
            return "find charge", order
        # Only the refund's own request, if it got as far as the proxy, ties a charge to its order.
        sent = (e for e in self.restaurant.proxy.exchanges if fields["charge"].encode() in e.body)
        return next((("find refund", self.label(e)[1]) for e in sent), None)

    def __call__(self, exchange: Exchange) -> Fault | None:
        effect, order = self.label(exchange) or (None, None)
        if order in self.victims and self.victims[order] == effect and order not in self.killed:
            # The request has left the worker and not reached the provider: it is in flight.
            self.restaurant.kill(exchange.client)
            self.killed[order] = exchange
        return self._seeded(exchange)

    def of_kind(self, *kinds: str) -> list[str]:
        return [order for order in self.orders if self.kinds[order] in kinds]

    async def run(self) -> None:
        for order, kind in self.kinds.items():
            self.bookings[order] = await self.restaurant.booking(order, kind)
        async with asyncio.TaskGroup() as tasks:
            await asyncio.gather(*(self.restaurant.add_worker() for _ in range(3)))
            for order, booking in self.bookings.items():
                await self.restaurant.start(booking)
                if order in self.victims:
                    # One at a time, or a kill could take the next victim's request with it.
                    await until(lambda order=order: order in self.killed)
                    tasks.create_task(self.restaurant.add_worker())


def per_order(records: list[dict], status: str) -> Counter[str]:
    return Counter(record["metadata"]["order"] for record in records if record["status"] == status)


def mails_per_order(mailbox: Mailbox) -> Counter[str]:
    return Counter(message["Subject"].removeprefix("Booking ") for message in mailbox.messages)


@pytest.mark.timeout(240)
async def test_a_hundred_bookings_survive_a_bad_network_and_killed_workers(
    restaurant, stripe, mailbox, proxy, office
):
    storm = proxy.plan = Storm(restaurant)
    ever_held = set()

    async def holds_by_order():
        holds = await office.holds()
        # Three of the kills can strike one booking in a row, which then waits for a person's word.
        for hold in [hold for hold in holds if hold.kind == "crashed"]:
            assert len(restaurant.killed) >= 3
            holds.remove(hold)
            with suppress(ow.Conflict):  # it was being run again
                await office.go_on(hold.effect_id or hold.workflow_ids[0], by="operator")
        ever_held.update(hold.tool for hold in holds)
        return {id.removeprefix("book:"): hold for hold in holds for id in hold.workflow_ids}

    async def states():
        found = await asyncio.gather(*(office.status(f"book:{order}") for order in storm.orders))
        return {order: status.state for order, status in zip(storm.orders, found, strict=True)}

    unfinished = list(storm.orders)

    async def at_rest():
        held = await holds_by_order()
        while unfinished:
            state = (await office.status(f"book:{unfinished[-1]}")).state
            needs_a_person = unfinished[-1] in held and state == "held"
            if state not in ("committed", "aborted", "residue") and not needs_a_person:
                return False
            unfinished.pop()
        return proxy.idle

    async def watch_until(task):
        await holds_by_order()
        return task.done()

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(storm.run())
        await until(lambda: watch_until(running), timeout=120)
    await until(at_rest, timeout=90)
    held = await holds_by_order()
    seated, aborted = storm.of_kind(SEATED), storm.of_kind(NO_TABLE, DECLINED)

    # Each fault hit each effect and each lookup, and each kill hit a request in flight.
    hits = {
        (storm.kinds[order], what, exchange.fault)
        for exchange in proxy.exchanges
        if exchange.fault and exchange.landed == (exchange.fault is not Fault.DROP_REQUEST)
        for what, order in [storm.label(exchange)]
    }
    lookups = [(kind, f"find {effect}") for kind, effect in EFFECTS if effect != "mail"]
    assert hits >= {(*target, fault) for target in EFFECTS + lookups for fault in LOSSES}
    assert [
        (restaurant.processes[exchange.client].returncode, exchange.landed)
        for exchange in storm.killed.values()
    ] == [(-signal.SIGKILL, fault is Fault.DELAY_REQUEST) for _, _, fault in Storm.KILLS]

    # Only mail is held, and only if its answer or its worker was lost.
    assert ever_held == {"send_confirmation"}
    sent = {storm.label(e)[1]: e for e in proxy.exchanges if e.verb == "MESSAGE"}
    unanswered = {order for order, e in sent.items() if e.fault}
    orphaned = {order for order, hold in held.items() if "worker was lost" in hold.reason}
    assert held.keys() == unanswered | orphaned
    answered = {
        order for order, e in sent.items() if e.client not in restaurant.killed
    } - unanswered
    assert answered and not answered & orphaned
    assert await states() == {
        **dict.fromkeys(seated, "committed"),
        **dict.fromkeys(held, "held"),
        **dict.fromkeys(aborted, "aborted"),
    }
    mails = mails_per_order(mailbox)
    assert mails == Counter(order for order in seated if order not in held or order in mails)

    # A person looks for each held mail in the server's records, and says what they found.
    proxy.plan = lambda _: None
    delivered = {message["Message-ID"] for message in mailbox.messages}
    found = {
        hold.effect_id: f"<{hold.effect_id}@restaurant.example>" in delivered
        for hold in held.values()
    }
    assert set(found.values()) == {True, False}
    for effect_id, happened in found.items():
        await office.resolve(effect_id, happened=happened, by="postmaster")

    async def all_committed():
        return all([(await office.status(f"book:{o}")).state == "committed" for o in held])

    await until(all_committed)
    assert await office.holds() == []

    # Each effect of a commit happened once, and so did each charge of a booking that aborted.
    charges, refunds = await stripe.records("charges"), await stripe.records("refunds")
    assert mails_per_order(mailbox) == Counter(seated)
    assert per_order(charges, "succeeded") == Counter(storm.of_kind(SEATED, NO_TABLE))
    assert per_order(charges, "failed") == Counter(storm.of_kind(DECLINED))

    # Each charge that landed for an aborted booking was refunded once, and no other refund was
    # even asked for. So there is no residue, and none was reported.
    owed = [c for c in charges if c["paid"] and c["metadata"]["order"] in aborted]
    assert Counter((r["charge"], r["amount"]) for r in refunds) == Counter(
        (charge["id"], charge["amount"]) for charge in owed
    )
    asked = {
        parse_qs(exchange.body.decode())["charge"][0]
        for exchange in proxy.exchanges
        if (exchange.verb, exchange.target) == ("POST", "/v1/refunds")
    }
    assert asked == {charge["id"] for charge in owed}
