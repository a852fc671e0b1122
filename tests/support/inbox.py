"""Reads the console's inbox as a person would, and decides through its forms."""

import html
import json
import re
from typing import NamedTuple

from onceward._web.console.inbox_forms import read_token

from .waiting import until


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


class Card(NamedTuple):
    token: str
    text: str
    choices: dict  # what each will cause, by its name
    fields: dict  # the form's name for each argument that can be edited

    @property
    def kind(self):
        return self.token.split(".")[0]

    @property
    def id(self):
        return self.token.split(".")[1]


def cards(reply):
    return [
        Card(
            re.search(r'data-version="(.+?)"', part)[1],
            words(part.partition(">")[2]),
            {
                name: words(said)
                for name, said in re.findall(r'<p id="(\S+)-\w{32}">(.*?)</p>', part)
            },
            dict(re.findall(r'<span><code>(\w+)</code>.*?name="(argument-[\w.]+)"', part, re.S)),
        )
        for part in reply.text.split('<li class="item"')[1:]
    ]


async def listed(client, **query):
    return cards((await client.get("/", params=query)).raise_for_status())


async def card(client, id, kind=None, saying=""):
    """Waits for the item with this id."""

    async def find():
        found = await listed(client, id=id)
        return next((c for c in found if kind in (None, c.kind) and saying in c.text), None)

    return await until(find)


async def decide(client, card, choice, status=200, **typed):
    name = read_token(card.token).name
    typed = {field if "." in field else f"{field}.{name}": text for field, text in typed.items()}
    reply = await client.submit("/inbox/decide", item=card.token, choice=choice, **typed)
    assert reply.status_code == status, words(reply.text)
    return reply


async def published(ledger, *tools):
    """Waits until a worker has told the types of these tools."""
    await until(
        lambda: {*tools} <= {t for (t,) in ledger.sql("SELECT tool FROM onceward.tool_types")}
    )


def deciders(ledger, kind):
    """The names on the sealed records of this kind."""
    rows = ledger.sql("SELECT payload FROM onceward.log WHERE route_status = %s", [kind])
    return [json.loads(payload).get("by") for (payload,) in rows]
