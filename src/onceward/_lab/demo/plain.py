"""Booking the usual way: try each call three times, and on giving up undo what is known."""

import asyncio
import contextlib
from typing import Any

import httpx

TRIES = 3
PAUSE = 0.1


class Failed(Exception):
    pass


async def book(http: httpx.AsyncClient, order: str) -> str:
    async def call(action: str, headers: dict[str, str] | None = None) -> Any:
        for number in range(TRIES):
            await asyncio.sleep(PAUSE * number)
            with contextlib.suppress(httpx.TransportError):
                reply = await http.post(f"/{action}/{order}", headers=headers)
                if reply.is_success:
                    return reply.json()
                if reply.status_code == 402:
                    break
        raise Failed

    table = None
    try:
        table = await call("reserve")
        await call("charge")
    except Failed:
        if table:
            with contextlib.suppress(Failed):
                await call("release", {"Reservation": str(table["number"])})
        return "gave_up"
    with contextlib.suppress(Failed):  # Nobody cancels a paid order over an email.
        await call("email")
    return "booked"
