"""An app for a process of its own. It keeps its provider's books in a file."""

import asyncio
import os
import sys
import time
from pathlib import Path

import onceward as ow

app = ow.App("courier", lease=float(os.environ.get("LEASE", 60)))


def note(book, line):
    with open(book, "a") as file:
        file.write(f"{line}\n")


def read(folder, book):
    return (folder / book).read_text().splitlines() if (folder / book).exists() else []


def is_slow(parcel):
    return parcel.startswith("slow") and not Path("answer").exists()


@app.tool(key="parcel")
async def collect(parcel: str) -> None:
    note("provider", f"collect {parcel}")
    await asyncio.sleep(0.05)
    while is_slow(parcel):
        if why := app.why_not_ready():
            note("draining", why)
        await asyncio.sleep(0.01)


@app.tool(key="parcel")
def deliver(parcel: str) -> None:
    note("provider", f"deliver {parcel}")
    time.sleep(0.05)
    if parcel == "lost":
        raise ConnectionError("the line\nwent dead")


@app.workflow(key="parcel")
async def ship(parcel: str) -> None:
    await collect(parcel)
    await asyncio.to_thread(deliver, parcel)


async def script():
    async with app:
        await ship("slow")
    print("went on")


if __name__ == "__main__":
    if "plain" in sys.argv:
        with app:
            asyncio.run(ship("slow"))
    else:
        asyncio.run(script())
