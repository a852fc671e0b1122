"""A plain HTTP service as a sandbox."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from re import Match
from urllib.parse import quote, urlencode

import httpx

from ..._contracts.files import LARGEST, parse_json, validated
from ..._contracts.format import CONTRACT, TIMEOUT
from ..._core.errors import Invalid, NotSent
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .plan import PLACE, Description, Operation, Plan
from .sandbox import Sandbox
from .verdicts import Stopped

WELL_KNOWN = "/.well-known/onceward"


@contextlib.asynccontextmanager
async def connect(url: str, headers: Mapping[str, str], plan: Plan) -> AsyncIterator[Sandbox]:
    """The plan's operations and contracts go before those that the service publishes."""
    if "?" in url or "#" in url:
        raise Invalid("--http takes the URL that paths are added to, so it has no query.")
    # A proxy from the environment would be another host than the one that was named.
    client = httpx.AsyncClient(
        headers=headers, timeout=None, trust_env=False, verify=ssl.create_default_context()
    )
    async with client:
        service = _Service(client, url.rstrip("/"))
        own, remark = await service.description()
        service.operations = own.operations | plan.operations
        contracts = own.tools | plan.tools
        listed: dict[str, Json] = {}
        for name, operation in service.operations.items():
            # An operation has no schema, so its contract is pinned to its method, path and body.
            listed[name] = {"name": name, "inputSchema": operation.model_dump(exclude={"note"})}
            if name in contracts:
                listed[name]["_meta"] = {CONTRACT: contracts[name].model_dump(exclude_unset=True)}
        yield Sandbox(listed, service.call, remark)


class _Service:
    def __init__(self, client: httpx.AsyncClient, base: str) -> None:
        self.operations: dict[str, Operation] = {}
        self._client, self._base = client, base

    async def description(self) -> tuple[Description, str]:
        """An empty one, and why, if it publishes none: the plan may be enough."""
        where = f"GET {WELL_KNOWN}"
        try:
            async with asyncio.timeout(TIMEOUT):
                reply = await self._send(self._client.build_request("GET", self._base + WELL_KNOWN))
            if reply["status"] != 200:
                raise Invalid(f"{where} gave {reply['status']}.")
            body = reply["content"][0]["text"].encode()
            return validated(Description, parse_json(body, where), where), ""
        except (Stopped, TimeoutError) as error:
            why = f"{where} got no answer: {str(error) or 'it took too long'}."
        except Invalid as error:
            why = str(error)
        return Description(format=1), f" {why}"

    async def call(self, tool: str, arguments: dict[str, Json], id: str | None) -> Json:
        if tool not in self.operations:
            raise NotSent(f"there is no operation {tool}")
        try:
            request = self._request(self.operations[tool], arguments, id)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise NotSent(f"the arguments of {tool} make no request: {error}") from None
        return await self._send(request)

    async def _send(self, request: httpx.Request) -> Json:
        body = bytearray()
        try:
            async with contextlib.aclosing(await self._client.send(request, stream=True)) as reply:
                if 300 <= reply.status_code < 400:
                    raise Stopped(f"{reply.status_code} is a redirect, which is not followed")
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > LARGEST:
                        raise Stopped(f"the reply is larger than the limit of {LARGEST:,} bytes")
        except httpx.HTTPError as error:
            raise Stopped(shorten(f"{type(error).__name__} {error}".strip())) from None
        content = [{"type": "text", "text": body.decode("utf-8-sig", errors="replace")}]
        return {"status": reply.status_code, "isError": reply.is_error, "content": content}

    def _request(self, operation: Operation, arguments: Json, id: str | None) -> httpx.Request:
        def segment(place: Match[str]) -> str:
            value = arguments.get(place[1])
            if value in (None, "", ".", "..") or isinstance(value, dict | list):
                raise NotSent(f"{operation.path} needs a text or a number for {place[1]}")
            return quote(_text(value), safe="")

        url = self._base + PLACE.sub(segment, operation.path)
        in_path = PLACE.findall(operation.path)
        rest = {name: value for name, value in arguments.items() if name not in in_path}
        headers = {"Idempotency-Key": id} if id else {}
        if operation.method in ("GET", "DELETE"):
            url, body = url + (f"?{query}" if (query := _form(rest)) else ""), None
        elif operation.body == "form":
            headers["Content-Type"], body = "application/x-www-form-urlencoded", _form(rest)
        else:
            headers["Content-Type"], body = "application/json", json.dumps(rest)
        return self._client.build_request(operation.method, url, content=body, headers=headers)


def _form(arguments: dict[str, Json]) -> str:
    return urlencode([pair for name, value in arguments.items() for pair in _pairs(name, value)])


def _pairs(name: str, value: Json) -> Iterator[tuple[str, str]]:
    """An object is spelled a[b]=1, and a list of objects a[0][b]=1. Other lists repeat the name."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _pairs(f"{name}[{inner}]", item)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _pairs(f"{name}[{place}]" if isinstance(item, dict | list) else name, item)
    elif value is not None:
        yield name, _text(value)


def _text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value)
