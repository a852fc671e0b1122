"""Marking arguments as secret, and that they reach their tool whole all the same."""

import dataclasses
import json
import traceback
from typing import Annotated

import pytest
from pydantic import (
    BaseModel,
    Field,
    Secret,
    SecretBytes,
    SecretStr,
    ValidationError,
    field_serializer,
)
from support.canaries import PIN, Leaky, Login, assert_clean, canary, echo
from support.counter import counter as counter
from support.counter import effect_id, result, text
from support.counter import front as front
from support.counter import operator as operator
from support.waiting import reaches, until

import onceward as ow
from onceward._contracts.format import ToolContract
from onceward._core.records.masking import Secrets

TOKEN = canary(0)
BINARY = b"qzx\xff\xfeqzx\x00qzx"


class Keys(BaseModel):
    signing: SecretBytes = Field(alias="signingKey")
    backup: "Keys | None" = None


@dataclasses.dataclass
class Account:
    name: str
    pin: Secret[int]
    logins: dict[str, Login]


class Blurred(BaseModel):
    password: SecretStr

    @field_serializer("password")
    def _blur(self, password):
        return str(password)


class Dropped(BaseModel):
    password: SecretStr = Field(SecretStr(""), exclude=True)


KINDS = [
    (SecretStr, SecretStr(TOKEN)),
    (Annotated[SecretStr | None, "optional"], SecretStr(TOKEN)),
    (SecretBytes, SecretBytes(BINARY)),
    (list[Login], [Login(user="ann", password=TOKEN, spare=[canary(1)])]),
    (Keys, Keys(signingKey=b"qzx-qzx-1", backup=Keys(signingKey=b"qzx-qzx-2"))),
    (Account, Account("ann", Secret[int](PIN), {"web": Login(user="ann", password=TOKEN)})),
]


async def test_secret_types_are_hidden_and_reach_the_tool_whole_on_another_worker(ledger):
    got = {}

    def declare(app, number):
        async def use(value) -> None:
            got[number] = value

        use.__annotations__["value"] = KINDS[number][0]
        return app.tool(name=f"use{number}", approval=True, wait=0)(use)

    async with ow.App("shop") as first:
        for number, (_, value) in enumerate(KINDS):
            with pytest.raises(ow.Held) as held:
                await declare(first, number)(value)
            assert "[secret]" in str(held.value) and "***" not in str(held.value)
            assert_clean(str(held.value))

    second = ow.App("shop")
    for number in range(len(KINDS)):
        declare(second, number)
    async with second:
        for hold in await second.holds():
            await second.approve(hold.effect_id, by="al")
        await until(lambda: len(got) == len(KINDS))
    assert got == {number: value for number, (_, value) in enumerate(KINDS)}


async def test_a_secret_type_that_would_not_come_back_is_refused(app):
    sent = []

    @app.tool(secret="named")
    async def use(
        plain=None,
        named: str = "",
        blurred: Blurred | None = None,
        dropped: Dropped | None = None,
        several: set[SecretStr] | None = None,
    ) -> None:
        sent.append(1)

    for args in (
        {"plain": SecretStr(TOKEN)},
        {"plain": {SecretStr(TOKEN): 1}},
        {"plain": Login(user="ann", password=TOKEN)},
        {"named": SecretStr(TOKEN)},
        {"named": TOKEN + "\ud800"},
        {"blurred": Blurred(password=TOKEN)},
        {"dropped": Dropped(password=TOKEN)},
        {"several": {SecretStr(TOKEN)}},
    ):
        with pytest.raises(ow.Invalid, match="cannot be stored") as refused:
            await use(**args)
        assert_clean("".join(traceback.format_exception(refused.value)))
    assert not sent


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"key": "token", "secret": "token"}, "'token' cannot make the key"),
        ({"key": lambda token: token[:4], "secret": "token"}, "'token' cannot make the key"),
        ({"key": "login"}, "'login' cannot make the key"),
        ({"resource": "a:{token}", "secret": ["token"]}, "'token' cannot make the resource"),
        ({"resource": lambda token: token, "secret": "token"}, "cannot make the resource"),
        ({"secret": "tokn"}, "not a parameter"),
        ({"secret": True}, "must be an argument's name"),
        ({"secret": "token", "omit": "token"}, "Choose one"),
        ({"pause_after": 0}, "whole number from 1"),
        ({"pause_after": True}, "whole number from 1"),
        ({"pause_after": 2.5}, "whole number from 1"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(options, why):
    def use(token: str, login: Login) -> None: ...

    with pytest.raises(ow.Invalid, match=why):
        ow.App("shop").tool(**options)(use)


def test_pause_after_is_kept_in_contracts_of_both_kinds():
    for count in (None, 3):
        tool = ow.App("shop").tool(name="use", pause_after=count)(lambda: None)
        written = ToolContract.model_validate({"pause_after": count}).contract("use")
        for contract in (tool._declared.contract, written):
            assert contract.read(contract.stored).pause_after == count


async def test_a_secret_makes_no_key_or_id_by_a_detour(app):
    leaky, token = Leaky(app), "qzx-qzx-qzx"

    @app.tool(key=lambda login: login.password.get_secret_value())
    async def sign_in(login: Login) -> None: ...

    @app.tool(key=lambda login: login.user)
    async def greet(login: Login) -> str:
        return login.user

    assert await greet(Login(user="ann", password=token)) == "ann"

    @app.workflow(secret="token")
    async def relay(token: str) -> None:
        await leaky.unmarked(token, "hello")

    with pytest.raises(ow.Invalid, match="'token' cannot make the key"):
        app.workflow(name="other", key="token", secret="token")(relay.__wrapped__)
    with pytest.raises(ow.Invalid, match="cannot make the key of sign_in"):
        await sign_in(Login(user="ann", password=token))
    with pytest.raises(ow.Aborted, match="cannot make the key of unmarked"):
        await relay(token)
    with pytest.raises(ow.Aborted, match="cannot make the id of a workflow"):
        await leaky.join(token, {"number": token})
    assert not leaky.got


async def test_a_correction_keeps_the_secret_that_it_could_not_see(app):
    leaky = Leaky(app)
    with pytest.raises(ow.Held):
        await leaky.grant(Login(user="ann", password=TOKEN), 1)
    (hold,) = await app.holds()
    moved = {"login": hold.args["login"] | {"spare": ["[secret]"]}}
    with pytest.raises(ow.Invalid, match="in place of a value"):
        await app.approve(hold.effect_id, by="al", args=moved)
    await app.approve(hold.effect_id, by="al", args=hold.args | {"days": 2})
    await until(lambda: leaky.got)
    assert leaky.got == [(TOKEN, 2)]


async def test_a_corrected_secret_is_sent_and_neither_value_is_told(app):
    leaky, login = Leaky(app), Login(user="ann", password=TOKEN)
    with pytest.raises(ow.Held) as held:
        await leaky.grant(login, 1)
    args = {"login": Login(user="ann", password=canary(1))}
    await app.approve(held.value.effect_id, by="al", args=args)
    await until(lambda: leaky.got)
    await reaches(app, held.value.effect_id, "committed")
    for kind in (ow.Conflict, ow.Held):  # the retry of the call that was held, and a new one
        with pytest.raises(kind, match="al corrected it") as told:
            await leaky.grant(login, 1)
        assert_clean(str(told.value))
    assert leaky.got == [(canary(1), 1)]


async def test_a_mark_that_comes_later_hides_what_still_waits_and_what_conflicts(ledger):
    def declare(app, **options):
        @app.tool(key="user", approval=lambda user: user == "ann", wait=0, **options)
        async def use(user: str, token: str) -> str:
            return echo(token)

        return use

    async with ow.App("shop") as before:
        use = declare(before)
        await use("bob", TOKEN)
        with pytest.raises(ow.Held, match="qzx"):
            await use("ann", TOKEN)

    use = declare(after := ow.App("shop"), secret="token")
    async with after, ow.App("shop") as without_code:
        assert (await after.holds())[0].args["token"] == "[secret]"
        assert (await without_code.holds())[0].args["token"] == TOKEN
        for user, token, error in (("bob", canary(1), ow.Conflict), ("ann", TOKEN, ow.Held)):
            with pytest.raises(error) as raised:
                await use(user, token)
            assert_clean(str(raised.value))
        assert (await without_code.holds())[0].args["token"] == "[secret]"


async def test_the_gateway_hides_what_its_contract_marks(front, counter, operator, caplog):
    call = await front({"put": {"secret": ["value"], "wait": 0}})
    counter.faults["put"] += [result(echo(TOKEN)), result(echo(TOKEN))]
    first = await call("put", name="a", value=TOKEN)
    assert text(first) == echo(TOKEN)
    replies = [await call("onceward_repeat", effect_id=effect_id(first))]
    assert [args["value"] for _, args, _ in counter.requests] == [TOKEN, TOKEN]
    counter.faults["put"] += [result(echo(canary(1)), error=True), "lose"]
    await call("put", name="b", value=canary(1))
    replies += [await call("put", name=name, value=canary(2)) for name in "cd"]
    replies += [await call("onceward_status"), await call("onceward_status", id=effect_id(first))]
    assert '"value":"[secret]"' in text(replies[2]) and "[secret]" in text(replies[4])
    assert_clean(json.dumps(replies) + repr(await operator.holds()) + caplog.text)


async def test_a_contract_file_cannot_show_a_secret_or_misspell_it(front, counter):
    for terms in ({"key": ["value"]}, {"resource": "join(':', ['a', args.value])"}):
        with pytest.raises(ValidationError, match="value is secret"):
            ToolContract.model_validate({"secret": ["value"], **terms})
    call = await front({"put": {"secret": ["valeu"]}})
    assert "secret names valeu" in text(await call("put", name="a", value=TOKEN))
    assert not counter.acts


@pytest.mark.parametrize(
    ("secret", "text", "shown"),
    [
        ("123", "cvc=123, order 91234", "cvc=[secret], order 91234"),
        ("hunter2-hunter3", "got 'hunt...ter3'", "got '[secret]...[secret]'"),
        ("hunter2-hunter3", "ends hunter2-hun…", "ends [secret]…"),
        ("a b/c&d=é", "GET /?p=a+b%2Fc%26d%3D%C3%A9 failed", "GET /?p=[secret] failed"),
        ('é"a\n', "GET /?j=%22%5Cu00e9%5C%22a%5Cn%22", "GET /?j=%22[secret]%22"),
        ('<"a"\\', "&quot;&lt;\\&quot;a\\&quot;\\\\&quot;", "&quot;[secret]&quot;"),
        ("secret", "[secret] and secret", "[secret] and [secret]"),
        ("cXp4__4=", "got b'qzx\\xff\\xfe'", "got b'[secret]'"),
        ("ab", "ab", "ab"),
    ],
)
def test_a_value_is_found_however_it_is_quoted_or_cut(secret, text, shown):
    assert Secrets([secret]).text(text) == shown


async def test_an_error_that_quotes_another_effects_secret_is_not_stored(app, ledger, caplog):
    known = []

    @app.tool(key="user", secret="password")
    async def enrol(user: str, password: str) -> None:
        known.append(password)

    @app.tool(key="user")
    async def welcome(user: str) -> None:
        raise TimeoutError(f"no reply for {user}/{known[0]}")

    @app.workflow(key="user")
    async def join(user: str) -> None:
        await enrol(user, "hunter2-hunter2")
        await welcome(user)

    with pytest.raises(ow.Held) as caught:
        await join("7")

    stored = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = 'observed'")
    for said in (str(caught.value), str(stored)):
        assert "no reply for 7/[secret]" in said and "hunter2" not in said
    assert "is unknown" in caplog.text and "hunter2" not in caplog.text


async def test_the_hold_of_a_bug_hides_the_secret_of_a_shared_effect(app):
    @app.tool(key="user")
    async def profile(user: str) -> str:
        return TOKEN

    @app.workflow(key="user", secret="token")
    async def join(user: str, token: str) -> None:
        await profile(user)

    @app.workflow(key="user")
    async def share(user: str) -> None:
        raise KeyError(await profile(user))

    await join("ann", TOKEN)
    with pytest.raises(ow.Held):
        await share("ann")

    (hold,) = await app.holds()
    assert "[secret]" in hold.reason and "KeyError" in hold.traceback
    assert_clean(hold.reason + hold.traceback)
