"""Pretend payments, mail and team chat. They keep their own records, and know nothing of ours."""

import asyncio
import json
import os
from datetime import UTC, datetime, timedelta
from typing import Annotated

import httpx
from fastapi import FastAPI, Header, HTTPException, Request
from pydantic import BaseModel
from standardwebhooks import Webhook

WEBHOOK_URL = os.environ["WEBHOOK_URL"]
SIGNER = Webhook(os.environ["WEBHOOK_SECRET"])
QUOTA, PERIOD = 5, timedelta(hours=1)
PRICES = {("acme", 1): 4900, ("globex", 1): 1500}

Key = Annotated[str, Header(alias="Idempotency-Key")]


class Controls(BaseModel):
    """For a test."""

    ahead: timedelta = timedelta(0)  # how far the clock has been moved on
    hang: str = ""  # the next of these records is made, and its request gets no answer
    hung_port: int = 0  # where that request came from


api = FastAPI()
controls = Controls()
records: dict[str, list[dict]] = {"refunds": [], "mails": [], "over_quota": [], "posts": []}


def now() -> datetime:
    return datetime.now(UTC) + controls.ahead


async def record(kind: str, request: Request, key: str | None = None) -> None:
    body = await request.json()
    if key and any(earlier["key"] == key for earlier in records[kind]):
        return
    records[kind].append(body | {"key": key, "at": now()})
    print(f"{kind}:", *(value for name, value in body.items() if name != "reference"), flush=True)
    if controls.hang == kind:
        controls.hang, controls.hung_port = "", request.client.port
        while not await request.is_disconnected():
            await asyncio.sleep(0.1)


@api.get("/orders/{shop}/{order}")
async def find_order(shop: str, order: int) -> dict:
    if (shop, order) not in PRICES:
        raise HTTPException(404, "No such order.")
    return {"order": order, "cents": PRICES[shop, order]}


@api.post("/refunds")
async def refund(request: Request, key: Key) -> None:
    await record("refunds", request, key)


@api.post("/posts")
async def post(request: Request, key: Key) -> None:
    await record("posts", request, key)


@api.post("/mails")
async def send_mail(request: Request) -> None:
    await request.body()  # first, so that nothing comes between the count and the record
    if sum(mail["at"] > now() - PERIOD for mail in records["mails"]) >= QUOTA:
        await record("over_quota", request)
        raise HTTPException(429, "Over the quota.", {"Retry-After": "60"})
    await record("mails", request)


@api.get("/mails")
async def find_mails(reference: str) -> list[dict]:
    return [mail for mail in records["mails"] if mail["reference"] == reference]


@api.put("/replies/{id}")
async def deliver_reply(id: str, mail: dict) -> dict:
    """Plays a customer who replies. The same id again is a redelivery of its webhook."""
    body, time = json.dumps(mail), now()
    headers = {
        "webhook-id": id,
        "webhook-timestamp": str(int(time.timestamp())),
        "webhook-signature": SIGNER.sign(id, time, body),
    }
    async with httpx.AsyncClient(timeout=20, trust_env=False) as client:
        reply = await client.post(WEBHOOK_URL, content=body, headers=headers)
    return {"delivered": reply.is_success}


@api.get("/records")
async def show_records() -> dict:
    return records


@api.patch("/controls")
async def control(changes: Controls) -> Controls:
    for name in changes.model_fields_set:
        setattr(controls, name, getattr(changes, name))
    return controls
