"""Secrets that are easy to find again in any spelling, and an app that tries to give them away."""

import json
from urllib.parse import quote

from pydantic import BaseModel, SecretStr

import onceward as ow

TELLTALE = "qzx"  # in every stretch of a canary, and in nothing else
PIN = 80417263950


def canary(number):
    return f"qzx{number}\"qzx'qzx é qzx\\qzx\nqzx<qzx&雪qzx/qzx"


def echo(value):
    """As providers and libraries quote a request."""
    body = json.dumps({"got": value})
    return f"{value} {value!r} {body} {body!r} {quote(str(value))}"


def assert_clean(text, where=""):
    for sign in (TELLTALE, str(PIN)):
        at = text.find(sign)
        assert at < 0, f"{where} shows a secret: {text[max(at - 200, 0) : at + 100]}"


class Login(BaseModel):
    user: str
    password: SecretStr
    spare: list[SecretStr] = []


class Leaky:
    """Every tool repeats what it was given, in its result or in its error."""

    def __init__(self, app):
        self.got = got = []

        @app.tool(key="user", secret="card")
        async def enrol(user: str, card: dict) -> dict:
            got.append(card)
            return {"enrolled": user, "card": card, "text": echo(card), card["number"]: 1}

        @enrol.undo
        async def expel(result: dict, card: dict) -> None:
            raise ow.Refused(f"cannot expel {echo(card)}")

        @app.tool(key="user", secret="token", settles_in=0, wait=0)
        async def lose(user: str, token: str) -> None:
            raise ConnectionError(f"lost {echo(token)}")

        @lose.lookup
        async def find(token: str):
            raise LookupError(f"no index for {echo(token)}")

        @app.tool(key="user", secret="token")
        async def refuse(user: str, token: str) -> None:
            raise ow.Refused(f"declined {echo(token)}")

        @app.tool(approval=True, wait=0)
        async def grant(login: Login, days: int) -> str:
            got.append((login.password.get_secret_value(), days))
            return echo(login.password.get_secret_value())

        @app.tool(key="user", secret="code", expires_in=600)
        async def reserve(user: str, code: str) -> str:
            return echo(code)

        @reserve.confirm(wait=0)
        async def keep(result: str, code: str) -> None:
            raise ConnectionError(f"lost {result}")

        @reserve.cancel
        async def cancel(result: str) -> None: ...

        @app.tool(key="user")
        async def unmarked(user: str, text: str) -> str:
            return text

        @app.tool(read_only=True, secret="token")
        async def peek(token: str) -> None:
            raise ConnectionError(f"lost {echo(token)}")

        @app.step(secret="phrase")
        async def derive(phrase: str) -> None:
            raise ValueError(f"weak {echo(phrase)}")

        @app.workflow(key="user")
        async def join(user: str, card: dict, regret: bool = False) -> dict:
            enrolled = await enrol(user, card)
            if regret:
                raise ValueError(f"regret {echo(card)}")
            return enrolled

        @app.workflow(key="user")
        async def inner(user: str, text: str) -> str:
            return await unmarked(user, f"Bearer {text}")

        @app.workflow(key="user", secret="token")
        async def outer(user: str, token: str) -> str:
            return await inner(user, token)

        @app.workflow(key="user")
        async def book(user: str, code: str) -> None:
            await reserve(user, code)

        @app.workflow(key="user")
        async def think(user: str, phrase: str, reads: bool) -> None:
            await (peek if reads else derive)(phrase)

        self.enrol, self.lose, self.refuse, self.grant = enrol, lose, refuse, grant
        self.join, self.outer, self.book, self.think = join, outer, book, think
        self.unmarked = unmarked
