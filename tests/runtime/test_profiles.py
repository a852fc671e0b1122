"""What a workflow requires: calls that are turned down, verified undos, and exposure."""

import pytest
from support import street as streets
from support.shop import held
from support.street import aborted, hold_of
from support.waiting import reaches

import onceward as ow

street = streets.street


@pytest.mark.parametrize(
    ("profile", "options", "why"),
    [
        ("compensation-safe", {}, "it has no undo"),
        ("speculation-safe", {"undo": True}, "before the workflow is decided"),
        ("externally-mediated", {"undo": True, "visible": True}, "before it is final"),
    ],
)
async def test_a_call_that_breaks_a_profile_raises_and_can_be_staged(
    app, street, profile, options, why
):
    send = street.tool("send", **options)

    @app.workflow(require=[profile])
    async def book():
        with pytest.raises(ow.Unsafe, match=f"send would break {profile}: .*{why}"):
            await send("7")
        assert street.acts == []
        await send.on_commit("7")

    await book()
    assert street.acts == ["send 7"]


async def test_an_unsafe_call_can_wait_for_a_person_instead(app, street):
    mail = street.tool("mail")

    @app.workflow(key="order", require=["compensation-safe"], on_unsafe="hold")
    async def book(order: str):
        await mail(order)

    error = await held(book("7"))
    assert "would break compensation-safe" in error.reason
    assert street.acts == []
    await app.approve(error.effect_id, by="operator")
    await reaches(app, "book:7", "committed")
    assert street.acts == ["mail 7"]


async def test_the_list_of_tools_is_enforced_in_nested_workflows_too(app, street):
    charge, mail, wire = (street.tool(name) for name in ("charge", "mail", "wire"))

    @app.workflow
    async def inner():
        await wire("7")

    @app.workflow(tools=[charge, mail.on_commit])
    async def book():
        await charge("7")
        with pytest.raises(ow.Unsafe, match="may only be staged"):
            await mail("7")
        with pytest.raises(ow.Unsafe, match="wire is not among"):
            await wire.on_commit("7")
        assert isinstance((await aborted(inner())).cause, ow.Unsafe)
        await mail.on_commit("7")

    await book()
    assert street.acts == ["charge 7", "mail 7"]


async def test_a_later_turn_cannot_drop_what_its_block_requires(app, street):
    mail = street.tool("mail")
    async with app.begin("chat", require=["compensation-safe"]) as block:
        block.suspend()
    with pytest.raises(ow.Unsafe):
        async with app.begin("chat"):
            await mail("7")
    assert street.acts == []


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"require": ["safe"]}, "The profiles are: unknown-safe, compensation-safe"),
        ({"on_unsafe": "ignore"}, 'must be "raise" or "hold"'),
        ({"tools": [print]}, "which is no tool"),
        ({"requires": []}, "cannot have the option 'requires'"),
    ],
)
def test_a_mistyped_requirement_is_refused(options, problem):
    with pytest.raises(ow.Invalid, match=problem):
        ow.App("shop").workflow(name="book", **options)(lambda: None)


def giving_up(app, tool):
    @app.workflow(key="order")
    async def book(order: str):
        await tool(order)
        raise ValueError("sold out")

    return book


@pytest.mark.parametrize("gone", [True, False])
async def test_an_undo_that_does_not_neutralize_ends_as_residue(app, street, gone):
    charge = street.tool("charge", undo=True)
    charge.taken_back.verify(lambda result: gone)

    error = await aborted(giving_up(app, charge)("7"))

    assert street.acts == ["charge 7", "undo-charge 7"]
    assert [item.reason for item in error.residue] == (
        [] if gone else ["its undo was carried out, and yet it still stands"]
    )
    assert (await app.status("book:7")).state == ("aborted" if gone else "residue")


async def test_an_undo_that_cannot_be_verified_is_held(app, street):
    charge = street.tool("charge", undo=True, wait=0.2, timeout=3)
    charge.taken_back.verify(lambda result: None)

    error = await held(giving_up(app, charge)("7"))
    assert "may still stand" in error.reason
    await app.resolve(
        (await hold_of(app, "unverified_undo")).effect_id, happened=True, by="operator"
    )
    await reaches(app, "book:7", "aborted")
    assert street.acts == ["charge 7", "undo-charge 7"]


async def test_an_undone_effect_that_was_seen_is_reported_with_its_reactions(app, street):
    book = giving_up(app, street.tool("offer", undo=True, visible=True))

    error = await aborted(book("7"))
    (exposure,) = error.exposed
    assert "undone, but exposed" in str(error)
    assert (exposure.tool, exposure.reactions) == ("offer", ())
    assert exposure.seconds > 0

    await app.react(exposure.effect_id, by="supplier", note="bought steel")
    assert (await app.status("book:7")).exposed[0].reactions == ("supplier (bought steel)",)


async def test_what_outsiders_saw_under_mediation_is_final(app, street):
    offer, notice = (street.tool(name, undo=True, visible=True) for name in ("offer", "notice"))
    charge = street.tool("charge", undo=True)
    street.faults["notice"].append(ow.Refused("no such address"))

    @app.workflow(require=["externally-mediated"])
    async def tender():
        for tool in (offer, notice, charge):
            await tool.on_commit("7")

    assert "no such address" in (await held(tender())).reason
    assert street.acts == ["charge 7", "offer 7"]


async def test_a_reaction_needs_an_effect_that_happened(app, street):
    offer = street.tool("offer", visible=True)
    street.faults["offer"].append(ow.Refused("closed"))
    with pytest.raises(ow.Refused) as refused:
        await offer("7")

    with pytest.raises(ow.Conflict, match="is refused, so no reaction"):
        await app.react(refused.value.effect_id, by="supplier")
