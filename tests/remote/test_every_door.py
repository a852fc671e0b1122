"""One set of scenarios for the library, the Python client and the TypeScript package."""

import contextlib
import signal

import pytest
from support.doors import REMOTE_DOORS, Failed, open_shop, shared_site
from support.waiting import until

import onceward as ow


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    with shared_site(cluster, tmp_path_factory) as site:
        yield site


@pytest.fixture(params=["library", *REMOTE_DOORS])
async def shop(request, site, tmp_path):
    async with open_shop(request.param, site, tmp_path) as shop:
        yield shop


@pytest.fixture
async def agent(shop):
    return await shop.agent()


def effects(shop):
    return [act for act in shop.provider.acts if not act.startswith(("step", "look"))]


async def test_a_key_is_one_effect_for_one_tenant(shop, agent):
    assert await agent("charge", order="7", cents=5) == {"receipt": 1}
    assert await agent("charge", order="7", cents=5) == {"receipt": 1}
    with pytest.raises(Failed, match=r"^Conflict: .*cents"):
        await agent("charge", order="7", cents=6)
    for tenant in "aab":
        await agent("as_tenant", tenant=tenant, tool="charge", order="8")
        await agent("invoice", order="8", shop=tenant)
    assert shop.provider.acts == ["charge 7", "charge 8", "invoice 8-a", "charge 8", "invoice 8-b"]
    await agent.stop()


async def test_calls_with_no_key_are_each_an_effect(shop, agent):
    assert [await agent("tip", order="7") for _ in range(3)] == [{"receipt": n} for n in (1, 2, 3)]
    await agent.stop()
    assert await (await shop.agent())("tip", order="7") == {"receipt": 4}


async def test_a_lost_reply_is_mended_as_the_contract_allows(shop, agent):
    for tool in ("charge", "reserve", "ship"):
        shop.provider.lose_reply(tool)
        await agent(tool, order="7")
    assert shop.provider.acts == ["charge 7", "reserve 7", "ship 7"]
    sent = [request.action for request in shop.provider.requests]
    assert sent == ["charge", "charge", "reserve", "find-reserve", "ship", "void-ship"]


async def test_a_black_box_is_held_for_an_operator(shop, agent):
    shop.provider.lose_reply("mail")
    for _ in range(2):
        with pytest.raises(Failed, match=r"^Held"):
            await agent("book", order="7")
    await shop.operator.resolve(await agent.hold("unknown"), True, [], "ada")
    assert await agent("result", id="book:7") == {"receipt": 1}
    assert shop.provider.acts == ["charge 7", "reserve 7", "mail 7"]


async def test_a_held_call_with_no_key_is_joined_by_its_retry(shop, agent):
    shop.provider.lose_reply("tip")
    with pytest.raises(Failed, match=r"^Held"):
        await agent("tip", order="7")
    await shop.operator.resolve(await agent.hold("unknown"), True, ["given"], "ada")
    assert await agent("tip", order="7") == "given"
    assert await agent("tip", order="7") == {"receipt": 2}


async def test_a_persons_result_that_the_code_cannot_use_can_be_given_again(shop, agent):
    shop.provider.lose_reply("tip")
    await agent("start", workflow="thank", order="7")
    id = await agent.hold("unknown")
    await shop.operator.resolve(id, True, ["mistyped"], "ada")

    async def correct():
        with contextlib.suppress(ow.Conflict):  # unless it is held just then
            await shop.operator.resolve(id, True, [{"receipt": {"number": 1}}], "ada")
            return True

    await until(correct)
    assert await agent("result", id="thank:7") == 1
    with pytest.raises(ow.Conflict, match="already confirmed"):
        await shop.operator.resolve(id, True, ["once more"], "ada")


async def test_a_tenant_is_not_shown_anothers_holds(shop, agent):
    with pytest.raises(Failed, match=r"^Held"):
        await agent("as_tenant", tenant="a", tool="pay", order="7", cents=500)
    seen = [len(await agent("holds", tenant=tenant)) for tenant in (None, "a", "b")]
    assert seen == [1, 1, 0]


async def test_a_call_inside_a_tool_is_not_repeated_with_it(shop, agent):
    shop.provider.lose_reply("charge")
    await agent("bundle", order="7")
    assert (shop.provider.acts, shop.provider.asked("charge")) == (["tip 7", "charge 7"], 2)


async def test_an_abort_undoes_names_its_residue_and_releases_nothing(shop, agent):
    for _ in range(2):
        with pytest.raises(Failed, match=r"^Aborted: .*none is left") as aborted:
            await agent("book", order="7", then="refuse")
        assert aborted.value.residue == ["reserve"]
    assert shop.provider.acts == ["charge 7", "reserve 7", "undo-charge 7-1"]
    with pytest.raises(Failed, match=r"^Aborted"):
        await agent("retry", workflow="book", order="7", then="refuse")
    assert shop.provider.acts[3:] == ["charge 7", "undo-charge 7-4"]


async def test_a_bug_holds_until_the_fix_is_out(shop, agent):
    with pytest.raises(Failed, match=r"^Held: .*has a bug"):
        await agent("book", order="7", then="bug")
    await agent.stop()
    assert await (await shop.agent(NEWER="1"))("result", id="book:7") == {"receipt": 1}
    assert shop.provider.acts == ["charge 7", "reserve 7", "mail 7"]


async def test_an_approval_is_an_operators(shop, agent):
    await agent("pay", order="6", cents=5)
    for order in "78":
        with pytest.raises(Failed, match=r"^Held"):
            await agent("pay", order=order, cents=500)
        id = await agent.hold("approval")
        assert len(shop.provider.acts) == int(order) - 6
        if order == "7":
            await shop.operator.approve(id, "ada", {"cents": 400}, None)
            await until(lambda: len(shop.provider.acts) == 2)
        else:
            await shop.operator.deny(id, "ada", "too much")
    assert await agent("holds") == []
    assert shop.provider.acts == ["pay 6-5", "pay 7-400"]


async def test_a_check_sees_quotes_and_a_reservation_follows_its_workflow(shop, agent):
    assert await agent("trip", order="7", budget=100) == 100
    with pytest.raises(Failed, match=r"^Aborted: .*over the budget"):
        await agent("trip", order="8", budget=99)
    assert shop.provider.acts == ["ticket 7", "buy 7", "confirm 7", "ticket 8", "cancel 8"]


async def test_a_wait_outlives_its_process_and_steps_are_not_run_again(shop, agent):
    id = await agent("start", workflow="wait", order="7")
    await agent.reaches(id, "waiting")
    await agent.kill()
    other = await shop.agent()
    await other("signal", id=id, payload={"ok": [1]})
    assert await other("result", id=id) == {"ok": [1]}
    assert shop.provider.acts[:3] == ["step id", "step stock", "charge 7-older"]
    assert [act.split()[0] for act in shop.provider.acts[3:]] == ["tip"]
    assert await other("wait", order="8", timeout=0.1) == "nothing"


async def test_a_deploy_that_goes_another_way_is_held(shop, agent):
    id = await agent("start", workflow="wait", order="7")
    await agent.reaches(id, "waiting")
    await agent.stop()
    newer = await shop.agent(NEWER="1")
    await newer("signal", id=id, payload=1)
    await newer.hold("diverged")
    assert effects(shop) == ["charge 7-older"]


async def test_branches_get_their_own_values_again_whatever_their_order(shop, agent):
    first = shop.provider.stall_reply("charge")
    id = await agent("start", workflow="fan", order="7")
    await until(lambda: shop.provider.asked("charge") == 3)
    await first.open()
    await agent.reaches(id, "waiting")
    await agent("signal", id=id, payload=None)
    await agent("result", id=id)
    assert [shop.provider.asked(action) for action in ("charge", "step", "tip")] == [3, 3, 3]


async def test_branches_do_not_lose_each_others_update(shop, agent):
    slow = shop.provider.stall_reply("write")
    done = agent("race", order="7")
    await slow.reached()
    await slow.open()
    with pytest.raises(Failed, match=r"Stale"):
        await done
    assert effects(shop) == ["write 7"]


async def test_a_nested_workflow_is_undone_by_itself(shop, agent):
    await agent("fall_back", order="7")
    assert shop.provider.acts == ["charge 7", "undo-charge 7-1", "ship 7"]


async def test_a_block_goes_on_in_another_process(shop, agent):
    await agent("turn", id="chat", order="7", suspend=True)
    assert shop.provider.acts == ["charge 7"]
    await (await shop.agent())("turn", id="chat", order="8", suspend=False)
    assert shop.provider.acts == ["charge 7", "charge 8", "mail 7", "mail 8"]


async def test_an_ask_gets_its_handlers_reply(shop, agent):
    reply = {"from": shop.app if shop.door == "library" else f"remote:{shop.app}"}
    assert [await agent("ask", order="6") for _ in range(2)] == [reply, reply]
    assert await agent("consult", order="7") == reply
    await until(lambda: shop.provider.asked("mail") == 3)
    charged = sorted(act for act in shop.provider.acts if act.startswith("charge"))
    assert charged == ["charge 6", "charge 7", "charge 7-sent"]


async def test_a_kill_in_a_call_leaves_one_effect(shop, agent):
    stalled = shop.provider.stall_reply("charge")
    agent("book", order="7")
    await stalled.reached()
    await agent.kill()
    assert await (await shop.agent())("result", id="book:7") == {"receipt": 1}
    assert shop.provider.acts == ["charge 7", "reserve 7", "mail 7"]


async def test_a_frozen_agents_late_reply_ends_the_hold(shop, agent):
    stalled = shop.provider.stall_reply("mail")
    await agent("start", workflow="book", order="7")
    await stalled.reached()
    agent.process.send_signal(signal.SIGSTOP)
    await stalled.open()
    other = await shop.agent()
    await other.hold("unknown")
    agent.process.send_signal(signal.SIGCONT)
    await other.reaches("book:7", "committed")
    assert shop.provider.acts == ["charge 7", "reserve 7", "mail 7"]
