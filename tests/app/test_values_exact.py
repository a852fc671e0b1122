"""A value comes back as it went in, type for type, or is refused."""

import collections
import dataclasses
import enum
import gzip
import json
import pathlib
import sys
import threading
import typing
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import httpx
import httpx2
import pydantic
import pytest
import requests
import stripe
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, create_model
from support.shop import Provider
from support.waiting import until

import onceward as ow
from onceward._app.declare.signature import Signature
from onceward._app.values.codec import Codec
from onceward._core.records import notes
from onceward._core.records.identity import plain
from onceward._core.safety import secrets

BERLIN = ZoneInfo("Europe/Berlin")
ID = uuid.UUID("6f1c0c1e-0b5a-4d0e-9a57-3f0f6f0c1abc")


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: int
    y: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Seat:
    row: Any
    colour: Colour = Colour.RED


class Payout(BaseModel):
    cents: int
    account: str = Field("house", exclude=True)
    note: Any = None
    _trace: Any = PrivateAttr(None)

    def traced(self, trace):
        self._trace = trace
        return self


class Urgent(Payout):
    by: date


class Signed(BaseModel):
    signature: bytes = Field(exclude=True)
    link: pydantic.HttpUrl = Field(alias="Link")


class Taxed(BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def _add_tax(cls, cents):
        return cents * 2


class Open(BaseModel, extra="allow"):
    name: str = ""


class Payouts(pydantic.RootModel[list[Payout]]):
    pass


class Login(BaseModel):
    password: SecretStr
    hint: str = ""


def codec(annotation=Any):
    return Codec("The value", annotation, 1 << 20)


def back(value, annotation=Any, later=None):
    stored = json.loads(json.dumps(codec(annotation).store(value)))
    return codec(later or annotation).restore(stored)


def seen(value):
    """All that a program can tell of a value, written without the code under test."""
    if isinstance(value, BaseModel):
        state = dict(value), value.__pydantic_private__, value.model_fields_set
        return type(value), seen(state)
    if isinstance(value, Seat):
        return Seat, seen(value.row), value.colour
    if isinstance(value, dict):
        return type(value), [(seen(key), seen(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(seen, value)))
    if isinstance(value, list | tuple):
        return type(value), [seen(item) for item in value]
    if isinstance(value, datetime | time):
        return type(value), value.isoformat(), value.fold, getattr(value.tzinfo, "key", None)
    return type(value), repr(value)


VALUES = [
    (dict, {"pdf": b"%PDF\xff", "on": date(2026, 1, 2), "sum": Decimal("7.10"), "id": ID}),
    (Any, [(1, 2), {3}, frozenset("ab"), Colour.PAIR, Rights(3), timedelta(days=-1), Point(1)]),
    (Any, {1: "a", (2, ID): "b", None: "c", Colour.RED: "d", b"\xff": "e", "a/~b": (1,)}),
    (Any, [collections.OrderedDict(b=1, a=2), collections.defaultdict(list), pathlib.Path("a")]),
    (datetime, datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN)),
    (Payout, Payout(cents=9, account="customer", note=(ID,)).traced({"span": b"\0"})),
    (Payout, Urgent(cents=9, by=date(2026, 1, 2))),
    (Any, {"payout": Payout(cents=9), "seat": Seat(Decimal(1))}),
    (Signed, Signed(signature=b"\xff", Link="https://example.com/a")),
    (list[Taxed], [Taxed(cents=1)]),
    (Open, Open(more={"at": datetime(2026, 1, 2)})),
    (Payouts, Payouts([Payout(cents=1, account="customer")])),
    (uuid.UUID, str(ID).upper()),
    (float, 900),
    (Payout, {"cents": 9}),
    (Payout, "not a payout"),
    (dict, {"a": 1, "$onceward": {"": {"as tuple": True}}}),
    (Any, [[1, {"$onceward:list": {"": {}}}], {"value": 1, "$onceward:value": {"": {}}}]),
]


@pytest.mark.parametrize(("annotation", "value"), VALUES)
def test_a_value_comes_back_as_it_went_in(annotation, value):
    assert seen(back(value, annotation)) == seen(value)


async def test_a_started_workflow_an_undo_and_a_repeat_all_get_what_went_in(ledger):
    bank, undone = Provider(), []
    value = {"all": [value for _, value in VALUES]}

    def declare(app):
        @app.tool(key="order")
        async def pay(order: str, body: dict):
            bank.send(body)
            return body

        @pay.undo
        async def refund(result, body):
            undone.append((result, body))

        @app.workflow(key="order")
        async def job(order: str, body: dict) -> None:
            await pay(order, body)
            raise ValueError("changed our mind")

        return pay, job

    async with ow.App("shop") as first:
        pay, job = declare(first)
        await job.start("undone", value)
        await until(lambda: undone)
        await pay("kept", value)
    async with ow.App("shop") as second:
        repeated = await declare(second)[0]("kept", value)

    assert seen([*bank.acts, *undone[0], repeated]) == seen([value] * 5)


async def test_an_argument_that_would_change_is_refused_before_anything_is_sent(app):
    bank = Provider()

    class Markup(str):
        pass

    @app.tool
    async def send(body):
        bank.send(body)

    for value, cause in [
        ({"html": Markup("<b>")}, "type Markup"),
        (datetime(2026, 1, 2, tzinfo=tz.gettz("Europe/Berlin")), "Use a ZoneInfo"),
        (Payout(cents=1).traced(threading.Lock()), "type lock"),
        (Payout(cents=1).traced(float("nan")), "JSON has no nan"),
        (Payout(cents=1).traced(SecretStr("hunter2")), "a secret"),
        (collections.deque([1], maxlen=1), "deque would not come back"),
    ]:
        with pytest.raises(ow.Invalid, match=cause):
            await send(value)
        assert cause in codec().try_store(value)[1]
    assert bank.requests == []


def test_what_came_back_right_before_is_stored_as_plain_json():
    class Whole(BaseModel):
        at: datetime
        sum: Decimal

    whole = Whole(at=datetime(2026, 1, 2, tzinfo=UTC), sum="7.10")
    assert codec(Whole).store(whole) == {"at": "2026-01-02T00:00:00Z", "sum": "7.10"}
    assert codec(tuple[bytes, uuid.UUID]).store((b"\xff", ID)) == ["_w==", str(ID)]
    assert codec(str).store({"a": [1.5, "$onceward"]}) == {"a": [1.5, "$onceward"]}


def test_the_plain_view_and_a_payload_have_no_notes_and_no_excluded_field():
    value = {"id": ID, "payout": Payout(cents=9, account="customer")}
    view = {"id": str(ID), "payout": {"cents": 9, "note": None}}

    assert plain({"body": codec().store(value)}) == {"body": view}
    assert Codec("The payload", Any, 1000, replayed=False).store(value) == view
    assert plain(codec().store(VALUES[-1][1])) == VALUES[-1][1]


def test_a_model_comes_back_under_code_that_has_changed_harmlessly():
    old = create_model("Old", cents=int, tip=(int, 1), to=(str, Field("a", exclude=True)))
    new = create_model(
        "New", cents=int, tip=(int, 2), to=(str, Field("b", exclude=True)), gift=(bool, False)
    )

    restored = back(old(cents=9), old, later=new)

    assert type(restored) is new
    assert dict(restored) == {"cents": 9, "tip": 1, "to": "a", "gift": False}
    assert restored.model_dump(exclude_unset=True) == {"cents": 9}


def test_stored_data_that_no_longer_fits_is_not_given_as_json():
    stricter = create_model("Payout", cents=int, currency=str)
    for stored in ({"cents": 9}, codec(Payout).store(Payout(cents=9))):
        with pytest.raises(ow.Invalid, match="currency"):
            codec(stricter).restore(stored)


@pytest.mark.parametrize(
    ("annotation", "stored"),
    [(str, {"id": 1}), (Payout, None), (uuid.UUID, "order-7"), (httpx.Response, {"id": 1})],
)
def test_json_that_merely_disagrees_with_its_annotation_still_opens(annotation, stored):
    assert codec(annotation).restore(stored) == stored


@pytest.mark.parametrize("name", ["this:Anything", "subprocess:Popen", "builtins:print"])
def test_stored_data_cannot_name_code_to_import_or_run(name):
    with pytest.raises(ow.Invalid, match="has not defined the class"):
        codec().restore(notes.attached(["true"], {"": {f"as class {name}": True}}))
    assert "this" not in sys.modules


def test_a_placeholder_raises_its_hold_wherever_it_lies():
    class Placeholder:
        def __getattribute__(self, name):
            raise ow.Held("It waits for a result.", reason="no result")

    for wrap in (lambda p: p, lambda p: {"a": [p]}, Seat, lambda p: Payout(cents=1).traced(p)):
        with pytest.raises(ow.Held):
            codec().try_store(wrap(Placeholder()))


def test_a_stripe_object_comes_back_without_its_api_key():
    data = {"id": "pi_1", "object": "payment_intent", "metadata": {"order": "7"}}
    data["latest_charge"] = {"id": "ch_1", "object": "charge"}
    intent = stripe.PaymentIntent.construct_from(data, "sk_test_hunter2", stripe_account="acct_1")

    for annotation in (Any, stripe.PaymentIntent):
        restored = back(intent, annotation)
        assert restored == intent
        assert (restored.stripe_account, restored.api_key) == ("acct_1", None)
    assert "hunter2" not in json.dumps(codec().store([intent]))
    assert codec(stripe.PaymentIntent | None).check(data) == intent


def test_an_openai_model_comes_back_though_the_sdk_never_validated_it():
    choice = {"index": 0, "finish_reason": "brand_new", "message": {"content": "hi"}}
    completion = ChatCompletion.construct(id="c1", choices=[choice], vendor={"a": 1})
    completion._request_id = "req_1"

    for annotation in (Any, ChatCompletion):
        restored = back(completion, annotation)
        assert seen(restored) == seen(completion)
        assert restored._request_id == "req_1"


@pytest.mark.parametrize("zone", [tz.tzutc(), tz.tzlocal(), tz.tzoffset(None, 3600)])
def test_the_timestamps_of_boto_come_back(zone):
    reply = {"Contents": [{"LastModified": datetime(2026, 1, 2, tzinfo=zone)}]}
    assert seen(back(reply)) == seen(reply)


@pytest.mark.parametrize("client", [httpx, httpx2, requests])
def test_a_response_comes_back_without_credentials(client):
    headers = {"ETag": "v1", "Set-Cookie": "id=hunter2", "X-Auth-Token": "hunter2"}
    headers["Content-Encoding"] = "gzip"
    if client is requests:
        response = requests.Response()
        response.status_code, response._content, response.url = 201, b'{"id": 1}', "/?k=hunter2"
        response.headers.update(headers)
    else:
        request = client.Request("POST", "http://127.0.0.1/?k=hunter2")
        body = gzip.compress(b'{"id": 1}')
        response = client.Response(201, headers=headers, content=body, request=request)

    restored = back(response)

    restored.raise_for_status()
    assert type(restored) is client.Response
    assert (restored.status_code, restored.json()) == (201, {"id": 1})
    assert restored.headers["etag"] == "v1"
    assert "hunter2" not in json.dumps(codec().store(response))


def test_marks_find_the_secrets_of_a_value_with_notes_and_nothing_else():
    def use(logins: list[Login], body: dict): ...

    signature = Signature("use", use, None, (), 1 << 20, "body")
    logins, body = [Login(password="hunter2")], {"key": (ID,), "to": Payout(cents=1, account="bob")}
    stored = signature.bind((logins, body), {}).stored

    assert secrets.in_args(stored, signature.secret).values == {"hunter2", str(ID), "bob"}
    assert signature.values(stored, None) == {"logins": logins, "body": body}


def test_a_correction_keeps_what_the_person_could_not_type():
    def pay(payout: Payout): ...

    signature = Signature("pay", pay, None, (), 1 << 20)
    payout = Payout(cents=9, account="customer", note={"pdf": b"\xff", "sum": Decimal(1)})
    old = signature.bind((payout,), {}).stored["payout"]
    typed = {"cents": 5, "note": plain(old)["note"] | {"sum": "2.50"}}

    new = notes.carried_over(old, signature.corrected("payout", typed))

    expected = Payout(cents=5, account="customer", note={"pdf": b"\xff", "sum": Decimal("2.50")})
    assert signature.corrected("payout", new) == new
    assert seen(signature.values({"payout": new}, None)["payout"]) == seen(expected)


def test_a_corrected_time_keeps_its_zone_and_is_the_instant_that_was_typed():
    old = codec(datetime).store(datetime(2026, 1, 1, tzinfo=BERLIN))
    corrected = codec(datetime).restore(notes.carried_over(old, "2026-07-01T00:00:00Z"))
    assert seen(corrected) == seen(datetime(2026, 7, 1, 2, tzinfo=BERLIN))


zones = st.sampled_from([None, UTC, BERLIN, timezone(timedelta(hours=-3), "ART")])
hashables = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.uuids(), st.dates()),
    *(st.timedeltas(), st.times(), st.datetimes(timezones=zones), st.sampled_from(Colour)),
    st.floats(allow_nan=False, allow_infinity=False),
    st.decimals(allow_nan=False, allow_infinity=False),
)


def made_of(leaves, keys):
    return st.recursive(
        leaves | st.frozensets(hashables, max_size=3),
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.tuples(inner, inner),
            st.dictionaries(keys, inner, max_size=3),
            st.builds(Seat, inner),
            st.builds(Point, st.integers(), inner),
            st.builds(Payout.traced, st.builds(Payout, cents=st.integers(), note=inner), inner),
        ),
        max_leaves=8,
    )


names = st.text() | st.sampled_from(["", "$onceward", "$onceward:value", "value", "~k", "~.a", "/"])
odd = st.floats() | st.builds(object) | st.complex_numbers() | st.builds(range, st.integers(0, 2))
annotations = st.sampled_from([Any, dict, str, float, list[int], Payout, Seat | None, set[str]])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(made_of(hashables, names), annotations)
def test_an_ordinary_value_is_never_refused_whatever_its_annotation(value, annotation):
    assert seen(back(value, annotation)) == seen(value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(made_of(hashables | odd, hashables | st.tuples(hashables)), annotations)
def test_any_value_comes_back_equal_or_is_refused(value, annotation):
    _, why = codec(annotation).try_store(value)
    assert why or seen(back(value, annotation)) == seen(value)
