"""What is refused where it is declared, and what a decorated function keeps."""

import inspect
import typing
from datetime import timedelta

import pydantic
import pytest

import onceward as ow


async def charge(order: str, cents: int = 900) -> dict:
    """Charges the card."""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "customer"}, "not a parameter of charge, which has: order, cents"),
        ({"key": []}, "names no argument"),
        ({"key": lambda customer: customer}, "must take the arguments of charge"),
        ({"key": "order", "omit": "order"}, "both the key"),
        ({"timeout": 0}, "more than zero"),
        ({"timeout": "30"}, "seconds or a timedelta"),
        ({"settles_in": -1}, "between zero"),
        ({"settles_in": True}, "seconds or a timedelta"),
        ({"dedupes_for": float("nan")}, "between zero"),
        ({"dedupes_for": timedelta(0)}, "more than zero"),
        ({"idempotent": "false"}, "True or False"),
        ({"read_only": True, "dedupes_for": 60}, "changes nothing"),
        ({"retries": 3}, "cannot have the option 'retries'"),
        ({"name": "a:b"}, "name of a tool"),
    ],
)
def test_a_contract_that_makes_no_sense_fails_where_it_is_declared(options, cause):
    with pytest.raises(ow.Invalid, match=cause):
        ow.App("shop").tool(**options)(charge)


def test_hooks_that_do_not_fit_fail_where_they_are_declared():
    app = ow.App("shop")
    tool, read = app.tool(settles_in=60)(charge), app.tool(name="read", read_only=True)(charge)

    with pytest.raises(ow.Invalid, match="retained_for must exceed settles_in"):
        tool.lookup(retained_for=60)(lambda order: None)
    with pytest.raises(ow.Invalid, match="must take the arguments of charge: order, cents"):
        tool.lookup(lambda order, customer: None)
    with pytest.raises(ow.Invalid, match="result, order, cents"):
        tool.undo(name="refund")(lambda order, cents: None)
    with pytest.raises(ow.Invalid, match="changes nothing"):
        read.undo(name="unread")(lambda result: None)
    tool.lookup(lambda order: None)
    with pytest.raises(ow.Invalid, match="already declared"):
        tool.lookup(lambda order: None)


def test_two_tools_cannot_share_a_name():
    app = ow.App("shop")
    app.tool(charge)
    with pytest.raises(ow.Invalid, match="already has a tool named charge"):
        app.tool(charge)


def test_a_generator_is_no_tool():
    def send():
        yield

    with pytest.raises(ow.Invalid, match="generator"):
        ow.App("shop").tool(send)


@pytest.mark.parametrize("id", ["", "a\0b", "\ud800", "x" * 513, 7])
def test_an_id_that_cannot_be_stored_is_refused(id):
    with pytest.raises(ow.Invalid):
        ow.App("shop").begin(id)


def test_a_tool_is_still_the_function_that_frameworks_expect():
    tool = ow.App("shop").tool(key="order")(charge)

    assert inspect.isfunction(tool)
    assert inspect.iscoroutinefunction(tool)
    assert (tool.__name__, tool.__doc__) == ("charge", "Charges the card.")
    assert inspect.signature(tool) == inspect.signature(charge)
    assert typing.get_type_hints(tool) == typing.get_type_hints(charge)
    assert pydantic.TypeAdapter(tool).json_schema() == pydantic.TypeAdapter(charge).json_schema()
