"""Arguments and results: what is stored, what comes back, and what is refused."""

import dataclasses
import enum
import functools
import typing
from datetime import UTC, datetime
from decimal import Decimal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shop import Provider

import onceward as ow
from onceward._app.values.codec import Codec
from onceward._core.records.identity import canonical, key_text


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Seat:
    row: int
    colour: Colour


class Receipt(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(alias="Amount")
    at: datetime
    seats: list[Seat]
    ratio: float = 0.0


RECEIPT = Receipt(Amount="9.10", at=datetime(2026, 1, 2, tzinfo=UTC), seats=[Seat(1, Colour.RED)])


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), "leaf")


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Receipt, RECEIPT),
        (list[Seat] | None, [Seat(2, Colour.RED)]),
        (bytes, b"\xff\x00"),
        (dict[int, tuple[str, float]], {1: ("a\0😀", 0.00001)}),
        (frozenset[str], frozenset("abc")),
        (int, 2**80 + 1),
    ],
)
async def test_a_replayed_value_has_its_annotated_type(ledger, annotation, value):
    calls = []

    async def echo(key, value):
        calls.append(value)
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    for _ in range(2):
        async with ow.App("shop") as app:
            assert await app.tool(key="key")(echo)("7", value) == value
    assert calls == [value]


async def test_what_cannot_be_stored_is_refused_before_anything_is_sent(app):
    bank = Provider()

    @app.tool
    async def charge(details, more=None):
        bank.send(details)

    for value, cause in [
        (object(), "type object would not come back"),
        (float("nan"), "JSON has no nan"),
        ({"a": [float("inf")]}, "JSON has no inf"),
        (RECEIPT.model_copy(update={"ratio": float("nan")}), "JSON has no nan"),
        ({1: "a", "1": "b"}, "two keys"),
        ("\ud800", "surrogate"),
        (iter([1]), "iterator"),
        ([pydantic.SecretStr("hunter2")], "secret"),
        ("x" * (1 << 20), "limit of 1,048,576 bytes"),
        ([[0] * 10_000] * 1_000_000, "limit of 1,048,576 bytes"),
        (10**5000, "number"),
        (nested(100_000), "nested deeper"),
        (circular(), "nested deeper"),
    ]:
        with pytest.raises(ow.Invalid, match=f"'details' of charge.*{cause}"):
            await charge(value)
    with pytest.raises(ow.Invalid, match="The arguments of charge"):
        await charge("x" * 600_000, "y" * 600_000)
    assert bank.requests == []

    await charge(nested(64))
    await charge("x" * 1_000_000)
    assert len(bank.requests) == 2


@pytest.mark.parametrize("key", [None, ""])
async def test_an_empty_key_is_refused(app, key):
    with pytest.raises(ow.Invalid, match="key of charge is empty"):
        app.tool(name="charge", key="order")(lambda order: None)(key)


async def test_an_outcome_is_kept_though_its_result_cannot_be(app):
    calls = []

    @app.tool(key="order")
    async def export(order: str):
        calls.append(order)
        return "x" * (2 << 20)

    assert len(await export("7")) == 2 << 20
    async with ow.App("shop") as later:
        with pytest.raises(ow.Error, match="happened, but its result could not be stored"):
            await later.tool(key="order")(export.__wrapped__)("7")
    assert calls == ["7"]


async def test_an_error_whose_text_cannot_be_stored_is_still_recorded(app):
    @app.tool
    async def charge():
        raise ow.Refused("bad \0 \ud800 " + "x" * 5_000_000)

    with pytest.raises(ow.Refused, match=r"bad \\0 \\ud800"):
        await charge()


async def test_calls_that_are_spelled_differently_are_one_effect(app):
    bank = Provider()

    @app.tool(key=lambda order: order["id"])
    async def charge(order: dict, *tags: str, cents: float = 900, **extra: int):
        return bank.send((order, tags, cents, extra))

    await charge({"id": 7, "sku": "a"}, "x", n=1)
    await charge({"sku": "a", "id": 7}, "x", n=1, cents=900.0)
    assert bank.acts == [({"id": 7, "sku": "a"}, ("x",), 900, {"n": 1})]


async def test_self_and_omitted_parameters_are_not_stored_but_reach_the_hooks(app, ledger):
    class Billing:
        bank = Provider("lose_reply")

        @app.tool(key="order", omit="token", tenant=ow.SHARED)
        async def charge(self, token, order: str) -> dict:
            return self.bank.send(order)

        @charge.lookup
        async def find(self, token, order: str):
            return self.bank.find() if token == "hunter2" else ow.ABSENT

    assert await Billing().charge("hunter2", "7") == await Billing().charge(object(), "7")
    assert "hunter2" not in str(ledger.sql("SELECT payload FROM onceward.log"))


async def test_an_undo_gets_what_was_sent_whatever_was_changed_since(app):
    undone = []

    @app.tool
    async def reserve(seats: list[int]) -> list[int]:
        return list(seats)

    reserve.undo(name="release")(lambda result, seats: undone.append((result, seats)))

    with pytest.raises(ValueError):
        async with app.begin("chat"):
            seats = [1, 2]
            (await reserve(seats)).clear()
            seats.append(3)
            raise ValueError
    assert undone == [([1, 2], [1, 2])]


async def test_a_renamed_tool_with_a_new_parameter_keeps_its_keys(ledger):
    async with ow.App("shop") as old:
        old.tool(name="charge", key="order")(lambda order: "first")("7")
    async with ow.App("shop") as new:
        assert new.tool(name="charge", key="order")(lambda order, note="": "again")("7") == "first"


def test_an_annotation_neither_rounds_a_value_nor_drops_its_fields():
    class Tipped(Receipt):
        tip: int

    amounts = Codec("amount", list[float], 1000)
    assert amounts.restore(amounts.store([2**53 + 1])) == [2**53 + 1]
    tipped = Tipped(tip=5, **RECEIPT.model_dump(by_alias=True))
    assert Codec("receipt", Receipt, 1000).store(tipped)["tip"] == 5


numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, deadline=None)
@given(numbers, numbers)
def test_two_amounts_share_an_identity_only_if_they_are_equal(a, b):
    codec = Codec("amount", int | float, 1000)
    for other in (b, float(a), a + 1):
        same = canonical(codec.store(a)) == canonical(codec.store(other))
        assert same == (a == other)


parts = st.lists(st.text("a:%3A", min_size=1), min_size=2, max_size=2)


@settings(derandomize=True, deadline=None)
@given(parts)
def test_a_key_of_several_parts_cannot_be_split_another_way(key):
    whole = ":".join(key)
    for place in (n for n, letter in enumerate(whole) if letter == ":"):
        other = [whole[:place], whole[place + 1 :]]
        assert (key_text("tool", key) == key_text("tool", other)) == (key == other)


class Line(typing.TypedDict):
    sku: str


def test_a_typed_dict_can_be_stored():
    codec = Codec("line", Line, 1000)
    assert codec.restore(codec.store({"sku": "a"})) == {"sku": "a"}


async def test_staging_a_method_takes_its_object(app):
    mail = Provider()

    class Mailer:
        @app.tool
        async def send(self, to: str, text: str = ""):
            mail.send((to, text))

    mailer = Mailer()
    async with app.begin("chat"):
        with pytest.raises(ow.Invalid, match="pass its object"):
            await mailer.send.on_commit("a@example.com", "hello")
        await mailer.send.on_commit(mailer, "a@example.com", "hello")
    assert mail.acts == [("a@example.com", "hello")]
