"""Workflows that share each other's effects by key, and so commit together."""

import asyncio

import pytest
from support import street as streets
from support.shop import held
from support.street import Pause, Street, aborted, hold_of
from support.waiting import reaches, until

import onceward as ow

street = streets.street


def ring(app, street, names, then=None, wait=60, sent=None):
    """A workflow for each name, which shares the link that the one before it has sent.

    Each goes on with its own entry in `then`.
    """
    own, link = street.tool("own", undo=True), street.tool("link", undo=True, wait=wait)
    sent = sent or asyncio.Barrier(len(names))

    @app.workflow(key="name")
    async def job(name: str) -> str:
        await own(name)
        await link(name)
        await sent.wait()
        await link(names[names.index(name) - 1])
        await sent.wait()
        if more := (then or {}).get(name):
            await more()
        return name

    return job


def made(names):
    return sorted(f"{tool} {name}" for tool in ("own", "link") for name in names)


def made_and_undone(names):
    return sorted([*made(names), *(f"undo-{act}" for act in made(names))])


async def all_reach(app, names, state):
    return [await reaches(app, f"job:{name}", state) for name in names]


def stage(*calls):
    async def staging():
        for tool, order in calls:
            await tool.on_commit(order)

    return staging


@pytest.mark.parametrize("names", ["ab", "abc"])
async def test_all_commit_when_nothing_fails(app, street, names):
    job = ring(app, street, names)

    assert await asyncio.gather(*map(job, names)) == list(names)
    assert sorted(street.acts) == made(names)


async def test_two_workers_that_each_find_the_ring_release_everything_once(app, street):
    async with ow.App("shop", lease=2) as second:
        other, sent, calls = Street(second), asyncio.Barrier(2), []
        other.acts = street.acts
        for name, worker, its in (("a", app, street), ("b", second, other)):
            mail = its.tool("mail")
            then = {n: stage((mail, n)) for n in "ab"}
            calls.append(ring(worker, its, "ab", then, sent=sent)(name))

        assert await asyncio.gather(*calls) == ["a", "b"]
    assert sorted(street.acts) == sorted([*made("ab"), "mail a", "mail b"])


async def test_a_member_that_was_suspended_is_woken_to_release_its_own(app, street):
    mail, pause = street.tool("mail"), Pause()
    job = ring(app, street, "ab", {"a": stage((mail, "a")), "b": pause}, wait=0.1)
    late = asyncio.create_task(job("b"))
    assert (await held(job("a"))).kind == "dependency"
    assert "mail a" not in street.acts

    pause.end()
    await asyncio.wait([late])

    assert [status.result for status in await all_reach(app, "ab", "committed")] == ["a", "b"]
    assert late.exception() is None or isinstance(late.exception(), ow.Held)
    assert sorted(street.acts) == sorted([*made("ab"), "mail a"])


async def test_one_that_gives_up_takes_the_others_with_it(app, street):
    async def give_up():
        raise ValueError("no")

    mail = street.tool("mail")
    job = ring(app, street, "abc", {"a": stage((mail, "a")), "c": give_up})

    errors = await asyncio.gather(*(aborted(job(name)) for name in "abc"))

    assert [error.kind for error in errors[:2]] == ["dependency"] * 2
    assert sorted(street.acts) == made_and_undone("abc")


@pytest.mark.parametrize("survives", [True, False])
async def test_all_wait_for_what_one_depends_on_outside_the_ring(app, street, survives):
    mail, pause = street.tool("mail"), Pause()

    @app.workflow(key="name")
    async def outer(name: str):
        await pause()

    then = {"a": stage((mail, "a")), "b": lambda: app.depend_on("outer:x", wait=0.1)}
    job = ring(app, street, "ab", then, wait=0.1)
    outside = await pause.start(outer("x"))
    await asyncio.gather(held(job("a")), held(job("b")))
    assert sorted(street.acts) == made("ab")

    pause.end(None if survives else ValueError())
    await (outside if survives else aborted(outside))

    await all_reach(app, "ab", "committed" if survives else "aborted")
    expected = sorted([*made("ab"), "mail a"]) if survives else made_and_undone("ab")
    assert sorted(street.acts) == expected


@pytest.mark.parametrize("approved", [True, False])
async def test_none_releases_before_all_are_approved(app, street, approved):
    mail, pay = street.tool("mail"), street.tool("pay", approval=True, wait=0.1)
    job = ring(app, street, "ab", {"a": stage((mail, "a")), "b": stage((pay, "b"))}, wait=0.1)
    await asyncio.gather(held(job("a")), held(job("b")))
    id = (await hold_of(app, "approval")).effect_id
    assert sorted(street.acts) == made("ab")

    await (app.approve(id, by="operator") if approved else app.deny(id, by="operator", reason="no"))

    await all_reach(app, "ab", "committed" if approved else "aborted")
    expected = sorted([*made("ab"), "mail a", "pay b"]) if approved else made_and_undone("ab")
    assert sorted(street.acts) == expected


async def test_what_can_be_undone_is_released_first_so_that_a_refusal_leaves_nothing(app, street):
    mail, seat = street.tool("mail"), street.tool("seat", undo=True)
    street.faults["seat"].append(ow.Refused("full"))
    job = ring(app, street, "ab", {"a": stage((mail, "a")), "b": stage((seat, "b"))})

    await asyncio.gather(aborted(job("a")), aborted(job("b")))

    assert sorted(street.acts) == made_and_undone("ab")


async def test_nothing_irreversible_is_staked_on_a_partners_expired_reservation(app, street):
    mail, seat = street.tool("mail"), street.tool("seat", expires_in=0.001)
    job = ring(app, street, "ab", {"a": stage((mail, "a")), "b": lambda: seat("b")})

    errors = await asyncio.gather(aborted(job("a")), aborted(job("b")))

    assert "has expired" in str(errors[0])
    assert {"mail a", "confirm-seat b"}.isdisjoint(street.acts)


@pytest.mark.parametrize("operator", ["tries again", "aborts it", "aborts its partner"])
async def test_a_refusal_after_a_partners_point_of_no_return_holds(app, street, operator):
    mail, pay = street.tool("mail"), street.tool("pay")
    street.faults["pay"].append(ow.Refused("no funds"))
    job = ring(app, street, "ab", {"a": stage((mail, "a")), "b": stage((pay, "b"))}, wait=0.1)
    await asyncio.gather(held(job("a")), held(job("b")))
    hold = await hold_of(app, "refused")
    assert sorted(street.acts) == sorted([*made("ab"), "mail a"])

    if operator == "tries again":
        await app.resolve(hold.effect_id, happened=False, by="operator")
        await all_reach(app, "ab", "committed")
        assert sorted(street.acts) == sorted([*made("ab"), "mail a", "pay b"])
    else:
        await app.abort("job:b" if operator == "aborts it" else "job:a", by="operator")
        await reaches(app, "job:b", "aborted")
        assert [item.tool for item in (await reaches(app, "job:a", "residue")).residue] == ["mail"]
        assert sorted(street.acts) == sorted([*made_and_undone("ab"), "mail a"])


async def test_a_ring_with_a_declared_dependency_is_a_deadlock(app, street):
    job = ring(app, street, "ab", {"a": lambda: app.depend_on("job:b")})

    errors = await asyncio.gather(aborted(job("a")), aborted(job("b")))

    assert sorted(error.kind for error in errors) == ["deadlock", "dependency"]
    assert sorted(street.acts) == made_and_undone("ab")


async def test_a_ring_with_reads_of_uncommitted_writes_is_a_deadlock(app, street):
    (get, put, _), written = street.counters(), asyncio.Barrier(2)

    def skew(mine, theirs):
        async def write_and_read():
            await put(mine, 1)
            await written.wait()
            await get(theirs)

        return write_and_read

    job = ring(app, street, "ab", {"a": skew("x", "y"), "b": skew("y", "x")})

    errors = await asyncio.gather(aborted(job("a")), aborted(job("b")))

    assert "deadlock" in [error.kind for error in errors]
    assert street.values == {"x": 0, "y": 0}


async def test_a_deadlock_over_resources_spares_the_one_on_which_the_other_rests(app, street):
    own, link = street.tool("own", undo=True), street.tool("link", undo=True)
    (_, put, _), both = street.counters(), asyncio.Barrier(2)

    @app.workflow
    async def older():
        await put("x", 1)
        await both.wait()
        await link("7")
        await both.wait()
        await put("y", 1)

    @app.workflow
    async def younger():
        await own("7")
        await link("7")
        await put("y", 2)
        await both.wait()
        await both.wait()
        await put("x", 2)

    victim = asyncio.create_task(aborted(older()))
    await until(lambda: street.acts)
    await younger()

    assert (await victim).kind == "deadlock"
    assert street.values == {"x": 2, "y": 2}
    assert not any(act.startswith("undo") for act in street.acts)
