"""Booking with Onceward: each tool says what its provider promises, and nothing retries by hand."""

from typing import Any, NamedTuple

import httpx

from ..._app.app import App
from ..._app.replies import ABSENT
from ..._app.scope import current
from ..._core.errors import Aborted, Held, NotSent, Refused
from .client import TIMEOUT, Book

LEASE = 2


class Tools(NamedTuple):
    charge: Any
    send_email: Any
    book: Any


async def post(
    http: httpx.AsyncClient, action: str, order: str, headers: dict[str, str] | None = None
) -> Any:
    headers = {"Idempotency-Key": current().effect_id, **(headers or {})}
    reply = await http.post(f"/{action}/{order}", headers=headers)
    if reply.status_code == 402:
        raise Refused("card declined", stored=True)
    if reply.status_code == 429:
        raise NotSent("rate limited")
    if reply.is_error:
        raise RuntimeError(f"{reply.status_code} {reply.reason_phrase}")
    return reply.json()


async def find(http: httpx.AsyncClient, action: str) -> Any:
    reply = await http.get(f"/{action}/{current().effect_id}")
    return ABSENT if reply.status_code == 404 else reply.raise_for_status().json()


def tools(app: App, http: httpx.AsyncClient) -> Tools:
    @app.tool(key="order", timeout=TIMEOUT, settles_in=2)
    async def reserve(order: str) -> Any:
        return await post(http, "reserve", order)

    @reserve.lookup
    async def find_reservation() -> Any:
        return await find(http, "reserve")

    @reserve.undo(timeout=TIMEOUT, idempotent=True)
    async def release(table: Any, order: str) -> None:
        await post(http, "release", order, {"Reservation": str(table["number"])})

    @app.tool(key="order", timeout=TIMEOUT, dedupes_for=24 * 3600)
    async def charge(order: str) -> Any:
        return await post(http, "charge", order)

    @app.tool(key="order", timeout=TIMEOUT)
    async def send_email(order: str) -> None:
        await post(http, "email", order)

    @app.workflow(key="order")
    async def book(order: str) -> Any:
        table = await reserve(order)
        await charge(order)
        await send_email.on_commit(order)
        return table

    return Tools(charge, send_email, book)


def declare(app: App, http: httpx.AsyncClient) -> Book:
    book = tools(app, http).book

    async def outcome(order: str) -> str:
        try:
            await book(order)
        except Aborted:
            return "gave_up"
        except Held:
            return "held"
        return "booked"

    return outcome
