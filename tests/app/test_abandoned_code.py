"""The garbage collector closes abandoned code in the midst of other code, which must not notice."""

import asyncio
import contextlib
from contextvars import Context

import pytest

import onceward as ow
from onceward.integrations import _engines


@pytest.mark.parametrize("inside", ["a tenant", "an engine's workflow", "a block"])
async def test_closing_abandoned_code_leaves_the_running_codes_workflow_and_tenant(app, inside):
    @app.tool(key="order")
    async def reserve(order: str) -> str | None:
        return ow.current().tenant

    released = []

    @reserve.undo
    async def release(result: str | None, order: str) -> None:
        released.append(result)

    def abandoned():
        with {
            "a tenant": lambda: ow.tenant("other"),
            "an engine's workflow": lambda: _engines.barred("here"),
            "a block": lambda: app.begin("abandoned"),
        }[inside]():
            yield

    with contextlib.closing(abandoned()) as code:
        await asyncio.to_thread(Context().run, next, code)
        with ow.tenant("acme"), pytest.raises(ValueError, match="sold out"):
            async with app.begin("book"):
                code.close()
                await reserve("1")
                raise ValueError("sold out")

    assert released == ["acme"]
