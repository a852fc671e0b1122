import random

from support.shop import Provider, tool
from support.waiting import reaches

from onceward._core.growing import MOST_COPIED, plus


def test_each_version_equals_the_dict_made_the_same_way():
    chance = random.Random(1)
    versions = [({}, {})]
    for number in range(8 * MOST_COPIED):
        ours, plain = versions[-1 if chance.random() < 0.9 else max(-3, -len(versions))]
        key = str(number if chance.random() < 0.99 else chance.randrange(number + 1))
        versions.append((plus(ours, key, number), {**plain, key: number}))

    assert len(versions[-1][1]) > 4 * MOST_COPIED
    for ours, plain in versions:
        assert (list(ours.items()), len(ours)) == (list(plain.items()), len(plain))
        assert ours.get("absent") is None


async def test_a_long_workflow_is_held_run_again_and_undone_in_reverse(app, monkeypatch):
    monkeypatch.setattr("onceward._core.growing.MOST_COPIED", 3)
    charges, refunds, mails = Provider(), Provider(), Provider("lose_reply")
    charge, mail = tool(app, "charge", charges, undo=refunds), tool(app, "mail", mails)
    orders = [str(number) for number in range(12)]

    @app.workflow(key="name")
    async def batch(name: str) -> None:
        for order in orders:
            await charge(order)
        await mail(name)
        raise ValueError("sold out")

    await batch.start("all")
    (hold,) = (await reaches(app, "batch:all", "held")).holds
    await app.resolve(hold.effect_id, happened=True, by="operator")

    await reaches(app, "batch:all", "residue")
    assert (charges.acts, [order for _, order, _ in refunds.acts]) == (orders, orders[::-1])
