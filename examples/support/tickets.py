"""A support desk for several shops. Each ticket is one workflow, which lasts for days."""

import os
from contextlib import suppress
from datetime import datetime, timedelta

import httpx
from assistant import Plan, agent

import onceward as ow
from onceward.connectors.http import AsyncHTTP

DAY = timedelta(days=1)

app = ow.App("support", embedded=True)
client = httpx.AsyncClient(base_url=os.environ["PROVIDERS_URL"], timeout=20, trust_env=False)
providers = AsyncHTTP(client, not_sent={429})  # it sends the effect id as the key


@app.tool(key="order", tenant="shop", approval=True, dedupes_for=DAY)
async def refund(shop: str, order: int, cents: int) -> None:
    await providers.request("POST", "/refunds", json={"shop": shop, "order": order, "cents": cents})


# All shops share the quota. The mail service does not deduplicate, so there is a lookup.
@app.tool(key=("ticket", "subject"), tenant="shop", rate=(5, timedelta(hours=1)), settles_in=30)
async def send_mail(shop: str, ticket: int, to: str, subject: str, text: str) -> None:
    mail = {"shop": shop, "ticket": ticket, "to": to, "subject": subject, "text": text}
    await providers.request("POST", "/mails", json=mail | {"reference": ow.current().effect_id})


@send_mail.lookup
async def find_mail() -> object:
    found = await providers.request("GET", "/mails", params={"reference": ow.current().effect_id})
    return True if found else ow.ABSENT


@app.tool(key="day", dedupes_for=DAY)
async def tell_team(day: str, text: str) -> None:
    await providers.request("POST", "/posts", json={"day": day, "text": text})


@app.step
async def think(shop: str, said: list[str]) -> Plan:
    """A step, so that a re-run days later gets the same plan, and costs no tokens."""

    async def find_order(order: int) -> dict:
        return (await client.get(f"/orders/{shop}/{order}")).json()

    return (await agent.run(said, deps=find_order)).output


@app.workflow(key="ticket", tenant="shop")
async def handle(shop: str, ticket: int, customer: str, text: str) -> str:
    async def mail(subject: str, text: str) -> None:
        await send_mail(shop, ticket, customer, subject, text)

    said = [text]
    while (plan := await think(shop, said)).answer:
        answer = plan.answer
        if plan.refund:
            try:
                await refund(shop, plan.refund.order, plan.refund.cents)
            except ow.Refused:
                answer = "We are sorry, but we cannot refund this order."
        await mail(f"Answer {len(said)}", answer)

        if (reply := await reply_within(3 * DAY)) is None:
            await mail(f"Follow-up {len(said)}", "Did that help?")
            if (reply := await reply_within(4 * DAY)) is None:
                return "no reply"
        said.append(reply)
    return "solved"


async def reply_within(timeout: timedelta) -> str | None:
    with suppress(TimeoutError):
        return await app.receive("reply", timeout)
    return None


def workflow_id(shop: str, ticket: int) -> str:
    return f"handle@{shop}:{ticket}"


@app.inbox("replies")
async def on_reply(message: ow.Message) -> None:
    """Gets each verified webhook once. The signal is sent in the same transaction."""
    mail = message.payload
    await app.signal(workflow_id(mail["shop"], mail["ticket"]), "reply", mail["text"])


@app.step
async def count_approvals() -> int:
    return sum(hold.kind == "approval" for hold in await app.holds())


@app.workflow(schedule="0 9 * * *")
async def morning_report(time: datetime) -> None:
    await tell_team(f"{time:%Y-%m-%d}", f"Refunds to approve: {await count_approvals()}")
