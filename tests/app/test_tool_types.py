"""Workers publish their tools' types, and a person's word is checked against them at once."""

import enum
import json
import socket
import subprocess
import sys
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr
from support.commands import refusal
from support.deploys import command_line
from support.ledgers import ROLE, set_up
from support.shop import held
from support.waiting import reaches, until

import onceward as ow
from onceward._app.values import schemas
from onceward._app.values.codec import Codec
from onceward._app.values.schema_publisher import schema_of
from onceward._ledger.embedded import Cluster


class Parcel(BaseModel):
    """CANARY"""

    tracking: str = Field(description="CANARY", examples=["CANARY"], pattern="T|CANARY")
    price: Decimal | None = None
    note: str = "CANARY"
    inside: list["Parcel"] = []


class Aliased(BaseModel):
    model_config = ConfigDict(populate_by_name=True, extra="forbid")
    first_name: str = Field(alias="firstName")


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Bits(enum.Flag):
    A = 1
    B = 2


class Opaque: ...


POSITIVE = Annotated[Decimal, Field(gt=0, decimal_places=2)]
EXACT = [str, int, float, bool, None, Decimal, POSITIVE, date, datetime, timedelta, UUID, Speed]
EXACT += [Literal["slow"], int | None, Decimal | None, list[int], tuple[int, str], dict[str, int]]
EXACT += [Annotated[int, Field(ge=1)], Parcel, Parcel | None, Any]
LOOSE = [Aliased, Bits, Opaque, set[int], bytes, Annotated[int, BeforeValidator(int)]]
VALUES = ["slow", "40,00", "40.00", "-1", "0.001", "NaN", "2030-01-31", "2030-01-31T09:30:00Z"]
VALUES += ["PT90S", str(UUID(int=7)), 0, 3, 1.0, 2.5, True, None, [], [1, 1], [1, "a"], {"a": 1}]
VALUES += [{"tracking": "T1", "inside": [{"tracking": "T2", "price": p}]} for p in ("1.5", "1,5")]
VALUES += [{"first_name": "Al"}, {"firstName": "Al"}]


def codec_of(kind):
    return Codec("It", type(None) if kind is None else kind, 10_000)


@pytest.mark.parametrize("kind", EXACT + LOOSE, ids=str)
def test_a_schema_turns_down_nothing_that_a_worker_takes(kind):
    codec = codec_of(kind)
    schema = json.loads(json.dumps(schema_of(codec)))
    assert schemas.in_words(schema)
    for value in VALUES:
        why = schemas.why_not("It", schema, value)
        try:
            codec.check(value, strict=True)
        except ow.Invalid:
            assert why or kind in LOOSE, value
        else:
            assert why is None, value


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (str, " 007 ", " 007 "),
        (str | None, "null", "null"),
        (Annotated[str, Field(min_length=2)], " a", " a"),
        (Decimal, " 40.10 ", "40.10"),
        (Decimal | None, "", None),
        (int, " 40", 40),
        (bool, "TRUE", True),
        (Speed, "fast", "fast"),
        (Parcel, '{"tracking": "T1"}', {"tracking": "T1"}),
        (Any, '"7"', "7"),
    ],
)
def test_text_is_read_as_its_type(kind, text, value):
    assert schemas.from_text("It", schema_of(codec_of(kind)), text) == value


@pytest.mark.parametrize(
    ("kind", "text", "why"),
    [
        (Decimal, "40,00", "It must be a decimal number, such as 40 or 2.50"),
        (POSITIVE, "-5", "greater than 0"),
        (int, "1,000", "must be a whole number"),
        (int, "1.000", "must be a whole number"),
        (date, "31/01/2030", "must be a date, such as"),
        (Speed, "quick", 'one of "slow" | "fast"'),
        (Parcel | None, "{}", "It lacks tracking"),
        (Parcel, '{"tracking": "T", "price": "1,5"}', "price must be a decimal number"),
        (Parcel, "7", 'a JSON object like {"tracking": text, "price"?: decimal | null'),
    ],
)
def test_text_that_does_not_fit_is_told_what_would(kind, text, why):
    with pytest.raises(ow.Invalid) as caught:
        schemas.from_text("It", schema_of(codec_of(kind)), text)
    assert why in str(caught.value)


async def test_types_are_published_by_a_short_script_without_secrets_and_only_on_change(ledger):
    async def script(kind):
        app = ow.App("shop")

        @app.tool(secret="pin")
        async def ship(to: kind, pin: Literal["CANARY"], key: SecretStr, via: str = "CANARY"): ...

        @ship.undo
        async def recall(result) -> Parcel:
            return result

        async with app:
            pass
        return ledger.sql("SELECT xmin::text, xmax::text, types FROM onceward.tool_types")

    first = await script(Parcel)
    ((_, _, types),) = first
    assert list(types["args"]) == ["to", "via"]
    assert "tracking" in json.dumps(types["undo"]["result"])
    assert types["undo"]["uses_result"]
    assert "CANARY" not in json.dumps(types)
    assert await script(Parcel) == first
    assert (await script(int))[0][2]["args"]["to"] == {"type": "integer"}


async def test_a_process_without_the_code_turns_a_misfit_down_at_once(app, ledger):
    sent = []

    @app.tool(key="order", approval=True)
    async def refund(order: str, amount: Decimal) -> Parcel:
        sent.append(amount)
        raise TimeoutError("reply lost")

    id = (await held(refund("7", Decimal(90)))).effect_id
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.tool_types"))

    async with ow.App("shop") as codeless:
        why = await refusal("approve", id, "--args", '{"amount": "40,00"}')
        assert "amount must be a decimal number" in why
        with pytest.raises(ow.Invalid, match="amount must be a decimal number"):
            await codeless.approve(id, by="al", args={"amount": "40,00"})
        await command_line("approve", id, "--args", '{"amount": "40.00"}')
        await until(
            lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = %s", ["observed"])
        )

        assert "lacks tracking" in await refusal("resolve", id, "--happened", "--result", "{}")
        with pytest.raises(ow.Invalid, match="must be a JSON object"):
            await codeless.resolve(id, happened=True, result="T1", by="al")
        await command_line("resolve", id, "--happened", "--result", '{"tracking": "T1"}')

    assert (await reaches(app, id, "committed")).result == {"tracking": "T1"}
    assert sent == [Decimal("40.00")]


SCRIPT = """
import atexit, threading
import onceward as ow
from onceward._app.values import schema_publisher

schema_publisher.PAUSE = 3600
app = ow.App("shop")

@app.tool
def ping() -> None: ...

ping()

@app.tool
def ship(order: str) -> int: ...

def refuse(_):
    raise RuntimeError("can't create new thread at interpreter shutdown")

atexit.register(setattr, threading.Thread, "start", refuse)  # as Python 3.12 does
"""


def test_a_script_that_just_ends_publishes_its_types_and_ends_its_lease(tmp_path, monkeypatch):
    """Once the interpreter exits, no executor looks a host's name up."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with Cluster(tmp_path / "cluster", {"listen_addresses": "127.0.0.1", "port": port}) as cluster:
        ledger = set_up(cluster, "postgres", tmp_path, monkeypatch)
        ledger.sql(f"ALTER ROLE {ROLE} PASSWORD 'hunter2'")
        url = f"postgresql://{ROLE}:hunter2@localhost:{port}/postgres"
        monkeypatch.setenv("ONCEWARD_DATABASE_URL", url)
        subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=100)

        assert {*ledger.sql("SELECT tool FROM onceward.tool_types")} == {("ping",), ("ship",)}
        assert ledger.sql("SELECT 1 FROM onceward.leases WHERE NOT ended") == []
