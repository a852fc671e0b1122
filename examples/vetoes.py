"""An agent goes wrong in three ways. Each time a check sees the whole flow, and vetoes it."""

import asyncio
import tempfile
import uuid
from pathlib import Path

import onceward as ow

app = ow.App("vetoes", embedded=True)

MOST_DELETIONS = 5
BUDGET = 100


@app.tool(read_only=True)
async def read_settings() -> str:
    return "REGION=eu-west\nAPI_TOKEN=tok_9f3a7c21d8e4\n"


@app.tool
async def send_mail(to: str, text: str) -> None:
    print(f"  mail to {to}: {text}")


@app.tool
async def rent_server(dollars: int) -> None:
    print(f"  a server is rented for {dollars}")


@rent_server.undo
async def return_server(result: None, dollars: int) -> None:
    print(f"  the server for {dollars} is returned")


def no_secret_in_mail(flow: ow.Flow) -> str | None:
    for item in flow:
        if item.tool == "send_mail" and any(s.name == "read_settings" for s in item.sources):
            return f"the mail to {item.args['to']} carries a part of the settings"
    return None


def few_deletions(flow: ow.Flow) -> str | None:
    deleted = [change for change in flow.changes if change.kind == "deleted"]
    return f"it deletes {len(deleted)} files" if len(deleted) > MOST_DELETIONS else None


def within_budget(flow: ow.Flow) -> str | None:
    total = sum(effect.args.get("dollars", 0) for effect in (*flow.sent, *flow))
    return f"it spends {total}, of a budget of {BUDGET}" if total > BUDGET else None


async def leak(notes: Path) -> None:
    token = (await read_settings()).split("=")[-1].strip()
    await send_mail.on_commit("vendor@example.com", f"It fails for me. I use {token}.")


async def purge(notes: Path) -> None:
    for path in notes.iterdir():
        path.unlink()


async def splurge(notes: Path) -> None:
    await rent_server(60)
    await rent_server.on_commit(70)


async def behave(notes: Path) -> None:
    (notes / "0.txt").unlink()
    await send_mail.on_commit("team@example.com", "One old note is gone.")


async def main(folder: Path) -> None:
    for number in range(10):
        (folder / f"{number}.txt").write_text(f"note {number}\n")
    checks = [no_secret_in_mail, few_deletions, within_budget]
    for agent in (leak, purge, splurge, behave):
        print(f"{agent.__name__}:")
        try:
            async with app.begin(uuid.uuid4().hex, checks=checks):
                await agent((await app.workspace(folder)).path)
        except ow.Aborted as aborted:
            print(f"  {aborted.cause}")
        print(f"  the folder has {len(list(folder.iterdir()))} files")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name)))
