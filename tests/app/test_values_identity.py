"""Which keys and calls are the same: across spellings, harmless deploys and stored forms."""

import dataclasses
import unicodedata
import uuid
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import Field, create_model
from support.shop import Provider

import onceward as ow
from onceward._app.declare.signature import Signature
from onceward._core.records.identity import (
    MOST_FORMER_KEYS,
    canonical,
    difference,
    formerly_given,
    given,
    plain,
    same,
    stand_in,
)

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
ID = uuid.UUID("6f1c0c1e-0b5a-4d0e-9a57-3f0f6f0c1abc")
NFC, NFD = (unicodedata.normalize(form, "josé") for form in ("NFC", "NFD"))

Payout = create_model("Payout", cents=int, account=(str, Field("house", exclude=True)))


def bind(value, annotation=Any, key=None):
    def pay(order): ...

    pay.__annotations__ = {"order": annotation}
    return Signature("pay", pay, key, (), 1 << 20).bind((value,), {})


def differs(first, now):
    return difference(first.stored, now.stored, now.defaulted, first.defaulted)


def identity(call):
    return given(call.stored, call.defaulted)


def model(**defaults):
    return create_model("Order", id=int, **{n: (type(v), v) for n, v in defaults.items()})


def dataclass(**defaults):
    fields = [(name, type(default), default) for name, default in defaults.items()]
    return dataclasses.make_dataclass("Order", [("id", int), *fields])


@pytest.mark.parametrize("key", ["order", lambda order: ("shop", order)], ids=["name", "function"])
async def test_equal_keys_are_one_effect_with_one_result(app, key):
    pairs = [
        (datetime, NOON, NOON.astimezone(timezone(timedelta(hours=1)))),
        (Any, NOON.astimezone(ZoneInfo("Asia/Tokyo")), NOON),
        (Decimal, Decimal("7.00"), Decimal("7")),
        (Any, 7, Decimal("7.0")),
        (uuid.UUID, ID, str(ID).upper()),
        (str, f"order:{ID}".upper(), f"ORDER:{ID}"),
        (str, NFD, NFC),
        (dict, {"at": NOON, "n": Decimal("1.50")}, {"n": Decimal("1.5"), "at": NOON}),
    ]
    for number, (annotation, first, second) in enumerate(pairs):
        bank = Provider()

        async def pay(order, bank=bank):
            return bank.send(order)

        pay.__annotations__ = {"order": annotation}
        tool = app.tool(name=f"pay{number}", key=key, omit="bank")(pay)
        assert await tool(first) == await tool(second)
        assert bank.acts == [first]


def test_text_that_only_looks_like_an_equal_number_is_another_key_and_argument():
    one, other = bind("1.10", str, "order"), bind("1.1", str, "order")
    assert one.key != other.key
    assert differs(one, other) == 'order was "1.10" and is now "1.1"'
    assert bind(Decimal("1" * 40), key="order").key == "1" * 40


@pytest.mark.parametrize("key", ["order-7", 7, "x" * 40, "2026-01-01T13:00:00+01:00"])
def test_an_ordinary_key_is_stored_as_ever_and_has_no_former_text(key):
    call = bind(key, key="order")
    assert (call.key, call.former_keys) == (str(key), ())


@pytest.mark.parametrize(
    ("key", "released"),
    [
        (Decimal("7"), "7.00"),
        (Decimal("7.00000"), "7.00000"),
        (NOON, "2026-01-01T13:00:00+01:00"),
        (ID, str(ID).upper()),
        (NFC, NFD),
        (model(region="eu", gift=False)(id=1), '{"id":1,"region":"eu"}'),
    ],
)
def test_a_key_lists_the_text_that_an_equal_one_was_stored_under(key, released):
    call = bind(key, type(key), "order")
    assert released in call.former_keys
    assert call.key not in call.former_keys
    assert len(call.former_keys) <= MOST_FORMER_KEYS


@pytest.mark.parametrize("make", [model, dataclass])
async def test_a_key_that_gains_an_optional_field_is_the_same_effect(ledger, make):
    bank = Provider()
    for kind in (make(region="eu"), make(region="eu", gift=False)):

        async def pay(order):
            return bank.send(order.id)

        pay.__annotations__ = {"order": kind}
        async with ow.App("shop") as app:
            await app.tool(key="order")(pay)(kind(id=1))
    assert bank.acts == [1]


@pytest.mark.parametrize("make", [model, dataclass])
@pytest.mark.parametrize("now", [{"tip": 1, "gift": False}, {"tip": 2}, {}])
def test_a_harmless_deploy_changes_no_call(make, now):
    old, new = make(tip=1), make(**now)
    first, second = (bind({"a/b": [kind(id=1)]}, dict[str, list[kind]]) for kind in (old, new))

    assert identity(first) == identity(second)
    assert differs(first, second) == ""
    assert differs(first, bind({"a/b": [new(id=2)]}, dict[str, list[new]]))


@pytest.mark.parametrize("make", [model, dataclass])
def test_a_value_passed_in_place_of_a_default_is_a_difference(make):
    kind = make(tip=1)
    left, passed = bind(kind(id=1), kind), bind(kind(id=1, tip=2), kind)
    assert differs(left, passed) and differs(passed, left)
    assert identity(left) not in {
        identity(passed),
        *formerly_given(passed.stored, passed.defaulted),
    }


def test_a_changed_default_counts_only_if_it_was_passed():
    old = Signature("pay", lambda cents=900: None, None, (), 1000)
    new = Signature("pay", lambda cents=1000: None, None, (), 1000)
    assert differs(old.bind((), {}), new.bind((), {})) == ""
    assert differs(old.bind((900,), {}), new.bind((1000,), {})) == "cents was 900 and is now 1000"


def test_a_default_that_was_changed_in_place_or_made_anew_counts():
    kind = create_model(
        "Order",
        id=int,
        tags=(list[str], Field(default_factory=list)),
        token=(uuid.UUID, Field(default_factory=uuid.uuid4)),
    )
    first, second, tagged = kind(id=1), kind(id=1), kind(id=1, token=ID)
    tagged.tags.append("gift")

    assert differs(bind(first, kind), bind(second, kind))
    assert differs(bind(kind(id=1, token=ID), kind), bind(tagged, kind))
    assert differs(bind(model()(id=1)), bind(first, kind)) == ""


def test_a_call_is_known_in_the_form_that_the_release_stored():
    kind = model(tip=1, gift=False)
    now = bind([kind(id=1), {"pdf": b"\xff", "name": NFD}])
    released = [{"id": 1, "tip": 1}, {"pdf": "_w==", "name": NFD}]

    assert canonical({"order": released}) in formerly_given(now.stored, now.defaulted)
    assert difference({"order": released}, now.stored, now.defaulted) == ""
    assert difference({"order": stand_in(released)}, now.stored, now.defaulted) == ""
    assert same(plain(now.stored["order"]), now.stored["order"])


def test_an_excluded_field_tells_calls_apart_and_is_never_quoted():
    house = bind(Payout(cents=9), Payout)
    ann, bob = (bind(Payout(cents=9, account=name), Payout) for name in ("ann", "bob"))

    assert differs(ann, bob) == "order has another class, excluded field or private attribute"
    assert differs(house, ann) and differs(ann, house)
    assert len({identity(house), identity(ann), identity(bob)}) == 3
    assert identity(house) not in formerly_given(ann.stored, ann.defaulted)
    assert same(stand_in(ann.stored["order"]), ann.stored["order"])
    assert not same(stand_in(ann.stored["order"]), bob.stored["order"])
    assert same(stand_in({"cents": 9}), bob.stored["order"])


def test_a_wide_model_has_a_bounded_number_of_former_texts():
    kind = model(**{f"field{number}": number for number in range(60)})
    call = bind(kind(id=1), kind, "order")
    assert 0 < len(list(formerly_given(call.stored, call.defaulted))) <= 96
    assert 0 < len(call.former_keys) <= MOST_FORMER_KEYS
