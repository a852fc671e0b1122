"""Worker processes that are all asked for the same work at once."""

import asyncio

from support import faults

provider, spawn = faults.provider, faults.spawn


async def test_racing_workers_cause_each_effect_once_and_agree_on_its_result(provider, spawn):
    workers = await asyncio.gather(*(spawn(lease=10) for _ in range(3)))
    orders = [str(number) for number in range(20)]

    calls = [[worker.call("book", order) for worker in workers] for order in orders]
    answers = [await asyncio.gather(*rivals) for rivals in calls]

    steps = ("reserve", "charge", "ticket", "mail")
    assert sorted(provider.acts) == sorted(f"{step} {order}" for step in steps for order in orders)
    for order, rivals in zip(orders, answers, strict=True):
        assert rivals == [{"receipt": provider.acts.index(f"charge {order}") + 1}] * 3
