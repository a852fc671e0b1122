"""Books a group at the box office, all parties or none: `agency.py GROUP SEATS...`."""

import asyncio
import os
import sys

import httpx

import onceward as ow

WEEK = 7 * 86400

app = ow.App("agency", embedded=True)


async def post(path, body, headers=None):
    token = {"Authorization": f"Bearer {os.environ['BOX_OFFICE_TOKEN']}"}
    patience = float(os.environ.get("BOX_OFFICE_TIMEOUT", 25))
    async with httpx.AsyncClient(headers=token, timeout=patience, trust_env=False) as http:
        try:
            return await http.post(os.environ["BOX_OFFICE_URL"] + path, json=body, headers=headers)
        except httpx.ConnectError as error:
            raise ow.NotSent("the box office is away") from error


async def send(path, **arguments):
    key = ow.current().effect_id
    reply = await post(path, arguments, {"Idempotency-Key": key})
    match reply.is_error and reply.json().get("onceward"):
        case "refused" | "failed" | "voided":
            raise ow.Refused(reply.json()["detail"], stored=True)
        case "rejected" | "conflict" if reply.status_code != 401:
            raise ow.Refused(reply.json()["detail"])
        case "retry" | "rejected":  # a 401 can pass, and must not end an undo
            raise ow.NotSent(reply.json()["detail"])
    return {"key": key, **reply.raise_for_status().json()}


async def void(tool):
    key = ow.current().effect_id
    reply = await post("/.well-known/onceward/void", {"tool": tool, "key": key})
    match found := reply.raise_for_status().json():
        case {"outcome": "done" | "pruned"}:
            return {"key": key, **found["reply"]["json"]}
        case {"outcome": "refused"}:
            raise ow.Refused(found["reply"]["json"]["detail"], stored=True)
        case {"outcome": "voided"}:
            return ow.ABSENT
    return ow.PENDING


@app.tool(key="order", dedupes_for=WEEK)
async def buy(order: str, seats: int) -> dict:
    return await send("/sales", order=order, seats=seats)


@buy.void
async def void_sale():
    return await void("sell")


@buy.undo(dedupes_for=WEEK)
async def give_back(result: dict) -> dict:
    return await send("/.well-known/onceward/undo/sell", key=result["key"])


@app.workflow(key="group")
async def book(group: str, parties: list[int]) -> list[int]:
    return [(await buy(f"{group}/{n}", seats))["sale"] for n, seats in enumerate(parties)]


async def main(group, *parties):
    async with app:
        try:
            print("Sales:", await book(group, [int(seats) for seats in parties]))
        except ow.Error as error:
            sys.exit(str(error))


if __name__ == "__main__":
    if len(sys.argv) < 3 or not all(map(str.isdecimal, sys.argv[2:])):
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
