"""The route for providers that sign with schemes of their own."""

import functools
from collections.abc import Mapping

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from ..._bus.rates import Turn
from ..._bus.webhooks.config import Source
from ..._bus.webhooks.intake import KIND, Intake
from .site import Site


def mount(api: FastAPI, site: Site, sources: Mapping[str, Source]) -> None:
    door = Intake(site.bus, sources)
    site.rechecks[KIND] = door.recheck

    # What it takes is each provider's format, so it is no part of our schema.
    @api.post("/v1/webhooks/{source}", include_in_schema=False)
    async def webhook(source: str, request: Request) -> dict[str, str]:
        if source not in sources:
            raise HTTPException(404, "There is no source of webhooks by that name.")

        async def receive(body: bytes, turn: Turn) -> str:
            return await door.receive(source, request.headers, body, turn)

        is_signed = functools.partial(door.is_signed, source, request.headers)
        return {"id": await site.serve(request, receive, holds=True, is_signed=is_signed)}
