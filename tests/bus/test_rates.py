"""The limiter, on a clock that the test moves."""

import asyncio
import contextlib

import pytest
from support.shared_site import envelope
from support.site import operating

import onceward as ow
from onceward._bus import rates
from onceward._bus.intake import Intake, Replayed
from onceward._bus.producers import Producers
from onceward._bus.rates import Buckets, RateLimited, Rates
from onceward._core.messaging import wire


@pytest.mark.parametrize("rate", [1, 3, 500])
def test_a_name_gets_its_rate_and_saves_up_one_second(rate):
    now = [1000.0]
    buckets = Buckets(rate, lambda: now[0])

    def taken():
        count = 0
        while not buckets.wait("east"):
            buckets.spend("east")
            count += 1
        return count

    assert taken() == rate and not buckets.wait("west")
    now[0] += buckets.wait("east") + 1e-6
    assert taken() == 1
    now[0] += 100
    assert taken() == rate


def test_its_memory_is_bounded():
    buckets = Buckets(1)
    for number in range(2 * rates.MOST_NAMES):
        buckets.spend(str(number))

    assert len(buckets) == rates.MOST_NAMES


async def test_an_address_that_floods_waits_in_a_short_queue_of_its_own():
    limits, go_on, inside = Rates(500), asyncio.Event(), []
    limits.addresses = Buckets(1, lambda: 0.0)

    async def ask(address):
        async with limits.turn(address):
            inside.append(address)
            await go_on.wait()

    with contextlib.suppress(ValueError):
        async with limits.turn("flood"):
            raise ValueError
    waiting = [asyncio.create_task(ask(a)) for a in ["flood"] * rates.SUSPECTS_WAITING + ["other"]]
    await asyncio.sleep(0)

    with pytest.raises(RateLimited):
        await ask("flood")
    assert inside == ["flood"] * rates.SUSPECTS_AT_ONCE + ["other"]
    go_on.set()
    await asyncio.gather(*waiting)


def test_a_stranger_cannot_use_up_a_producers_rate(ledger):
    limits = Rates(3)
    limits.senders, limits.addresses = Buckets(3, lambda: 0.0), Buckets(2, lambda: 0.0)

    def post(sealed):
        async def work(_):
            body, door = wire.dump(sealed), Intake(host.bus)
            async with limits.turn("an address that they share") as turn:
                if sealed.route_status == "message":
                    return await door.receive(body, turn)
                return await door.request(body, "claim", turn)

        try:
            host.wait(work)
        except ow.Error as error:
            return type(error)

    with operating(ledger) as host:
        east = Producers(host).add("east", ["billing"], [], "ada").wait()
        real = [east.seal(envelope(east, "billing", key)) for key in "123"]
        claim = east.seal(envelope(east, "billing", kind="claim"))

        forged = [post(envelope(east, "billing", key)) for key in "12345"]
        assert forged == [ow.Held] * 2 + [RateLimited] * 3
        assert [post(real[0]) for _ in range(5)] == [None] * 5
        assert [post(claim) for _ in range(5)] == [None] + [Replayed] * 4
        assert [post(real[1]), post(real[2])] == [None, RateLimited]

    assert ledger.sql("SELECT count(*) FROM onceward.arrivals") == [(2,)]
