"""Stands in for your app in the image."""

import onceward as ow

app = ow.App("shop")


@app.tool(key="order")
async def confirm(order: str) -> None:
    print(f"Confirmed order {order}.")


@app.workflow(key="order")
async def checkout(order: str) -> None:
    await confirm(order)
