"""The desk's HTTP API. Each process that serves it is also a worker."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from tickets import app, handle, workflow_id

import onceward as ow

Shop = Literal["acme", "globex"]  # a real service takes it from the caller's credentials


class Ticket(BaseModel):
    customer: str
    text: str


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app:
        yield


api = FastAPI(lifespan=lifespan)


@api.put("/{shop}/tickets/{number}", status_code=202)
async def open_ticket(shop: Shop, number: int, ticket: Ticket) -> dict:
    """Safe to repeat, at any worker."""
    try:
        return {"id": await handle.start(shop, number, ticket.customer, ticket.text)}
    except ow.Conflict:
        raise HTTPException(409, "Another ticket has this number.") from None


@api.get("/{shop}/tickets/{number}")
async def show_ticket(shop: Shop, number: int) -> dict:
    try:
        status = await app.status(workflow_id(shop, number))
    except ow.Invalid:
        raise HTTPException(404, "No ticket has this number.") from None
    return {"state": status.state, "result": status.result}
