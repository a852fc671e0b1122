"""A server keeps its keys and its writes when its settings change, and never takes another's."""

import json
import re
import shlex

import pytest
from support.counter import Counter, effect_id, is_replay, state, text
from support.counter import counter as counter
from support.counter import front as front
from support.counter import operator as operator
from support.deploys import command_line, hold_of
from support.waiting import until

from onceward._mcp.config import identity

# A changed variable keeps a server's name. A token on its command line changes that too.
OLD = {"name": "shop-1", "place": "old", "program": "shop"}
CHANGES = [OLD | {"place": "new"}, OLD | {"name": "shop-2"}, OLD | {"place": ""}]


async def as_printed(reply, word):
    (command,) = re.findall(rf"`(onceward servers --{word} [^`]+)`", text(reply))
    return await command_line(*shlex.split(command)[1:])


@pytest.mark.parametrize("new", CHANGES)
@pytest.mark.parametrize("word", ["same", "different"])
async def test_a_key_is_held_until_a_person_has_said(front, counter, new, word):
    twin, old = Counter(), await front(**OLD)
    await old("mail", key="k", to="bo")
    call = await front(server=twin, **new)

    held = await call("mail", key="k", to="bo")
    assert state(held) == "held"
    await call("mail", key="other", to="cy")
    await as_printed(held, word)

    for one in (call, call, old):
        assert not (await one("mail", key="k", to="bo"))["isError"]
    assert counter.acts == ["mail bo"]
    assert twin.acts == ["mail cy", *["mail bo"] * (word == "different")]


@pytest.mark.parametrize("new", CHANGES)
async def test_a_held_write_goes_on_at_the_same_server(front, counter, operator, new):
    old, twin = await front({"mail": {"wait": 0}}, **OLD), Counter()
    counter.faults["mail"].append("lose")
    id = effect_id(await old("mail", to="bo"))
    await old.gate.__aexit__()
    call = await front(server=twin, **new)

    assert state(await call("mail", to="Bo")) == "held"
    await operator.resolve(id, happened=False, by="operator")
    held = await call("mail", to="bo")
    assert twin.requests == []
    assert "onceward servers" in (await hold_of(operator, "unsent")).action
    await as_printed(held, "same")

    assert await until(lambda: twin.acts) == ["mail bo"]
    assert is_replay(await call("mail", to="bo"))


@pytest.mark.parametrize("new", CHANGES)
async def test_a_success_that_may_be_another_servers_is_never_the_answer(front, counter, new):
    await (await front(**OLD))("mail", to="bo")
    call = await front(server=(twin := Counter()), **new)

    turned_back = await call("mail", to="bo")
    assert turned_back["isError"] and twin.acts == []
    await call("onceward_repeat", effect_id=effect_id(turned_back))
    assert twin.acts == ["mail bo"]


@pytest.mark.parametrize(
    ("one", "other"),
    [(OLD, OLD | {"name": "bank-1", "program": "bank"}), (CHANGES[2], CHANGES[2] | {"name": "b"})],
)
async def test_other_programs_and_other_ids_are_other_servers(front, counter, one, other):
    for known in (one, other):
        call = await front(**known)
        await call("mail", key="k", to="bo")
        await call("mail", to="cy")
    assert counter.acts == ["mail bo", "mail cy"] * 2


async def test_the_command_lists_servers_and_keeps_to_its_word(front):
    for known in (OLD, CHANGES[0]):
        await front(**known)
    pair = ["shop-1@old", "shop-1@new"]

    listed = json.loads(await command_line("servers", "--json"))["servers"]
    assert [(server["server"], *server["may_be"]) for server in listed] == [
        (*pair,),
        (*pair[::-1],),
    ]
    assert pair[1] in await command_line("servers", "--same", *pair)
    await command_line("servers", "--different", *pair, exits=1)
    await command_line("servers", "--same", pair[0], "typo", exits=1)


def test_what_an_editor_sets_at_each_start_is_no_part_of_a_server():
    def known(**env):
        program = identity.Program(["shop"], {"ACCOUNT": "a", **env}, "/srv")
        whole = identity.of_command(program, None)
        recognised = identity.recognised(program, whole)
        assert recognised.formerly == (f"{whole.name}@{whole.place}",)
        return recognised.place

    assert known(VSCODE_PID="1", SSH_AUTH_SOCK="/a", PATH="/b") == known(VSCODE_PID="2") == known()
    for name in ("ACCOUNT", "API_TOKEN", "CURSOR_API_KEY", "LC_API_KEY", "SHOP_PID"):
        assert known(**{name: "b"}) != known()


async def test_a_like_write_at_another_server_ends_no_doubt(front, counter):
    await front(**CHANGES[0])
    await front(**OLD)
    await command_line("servers", "--different", "shop-1@old", "shop-1@new")
    call, other = await front(**OLD), await front(server=Counter(), **CHANGES[0])
    counter.faults["mail"].append("err")

    replies = [await one("mail", to="bo") for one in (call, other, call)]

    assert [reply["isError"] for reply in replies] == [True, False, True]
    assert counter.acts == ["mail bo"]


async def test_an_error_under_a_former_name_turns_back_only_one_call(front, counter):
    counter.faults["mail"].append("err")
    await (await front(**OLD))("mail", to="bo")
    call = await front(**CHANGES[1])

    replies = [await call("mail", to=to) for to in ("cy", "cy", "di")]

    assert [reply["isError"] for reply in replies] == [True, False, False]


async def test_a_repeat_on_purpose_is_one_write_under_either_name(front, counter):
    old = await front(**OLD)
    id = effect_id(await old("mail", to="bo"))
    await old("onceward_repeat", effect_id=id)
    call = await front(**CHANGES[1])
    await command_line("servers", "--same", "shop-1@old", "shop-2@old")

    await call("onceward_repeat", effect_id=id)
    assert len(counter.acts) == 2
