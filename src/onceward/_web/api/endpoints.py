"""The routes."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ..._bus import effects, intake, remote
from ..._bus.rates import Turn
from ..._core.errors import Error
from ..._core.messaging import wire
from ..._core.messaging.producer import Producer
from ..._core.records.envelope import Envelope
from ..._core.records.types import Json
from . import openapi, problems
from .site import Site

# FastAPI's own would hand requests and exceptions, with any secret in them, to OpenTelemetry.
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


class _Operation(NamedTuple):
    name: str  # the end of its path, and the `route_status` of its requests
    shape: type[BaseModel]
    summary: str
    answer: Callable[[Producer, str, Json], Awaitable[Json]]


def build(site: Site) -> FastAPI:
    return _with(site, _operations(site))


def for_relays(site: Site) -> FastAPI:
    """Only what another site's relay needs."""
    return _with(site, [one for one in _operations(site) if one.name == "replies"])


def _with(site: Site, operations: list[_Operation]) -> FastAPI:
    api = FastAPI(
        title="Onceward",
        description=openapi.DESCRIPTION,
        version=version("onceward"),
        docs_url=None,  # both pages load scripts from outside
        redoc_url=None,
        redirect_slashes=False,
        telemetry=NO_TELEMETRY,
    )
    for kind in (Error, HTTPException, Exception):
        api.add_exception_handler(kind, problems.respond)
    door = intake.Intake(site.bus)
    site.rechecks[intake.KIND] = door.recheck

    @api.post("/v1/messages", **openapi.of_send())
    async def send(request: Request) -> Response:
        return _sealed(await site.serve(request, door.receive, holds=True))

    for operation in operations:
        _add(api, site, door, operation)
    return api


def _operations(site: Site) -> list[_Operation]:
    messages, own = remote.Remote(site.bus), site.effects
    return [
        _Operation("claim", remote.Claiming, "Claim messages under a new lease", messages.claim),
        _Operation("renew", remote.Renewal, "Extend a lease", messages.renew),
        _Operation("complete", remote.Completion, "Mark a message done", messages.complete),
        _Operation("fail", remote.Failure, "Have a message tried again later", messages.fail),
        _Operation("status", remote.Lookup, "Look up a message of one's own", messages.status),
        _Operation("replies", remote.Collection, "Fetch the replies to asks", messages.replies),
        _Operation(
            "intend",
            effects.Intent,
            "Ask for leave to carry out an effect",
            lambda producer, _, payload: own.intend(producer.name, payload),
        ),
        _Operation(
            "observe",
            effects.Outcome,
            "Report how an attempt ended",
            lambda producer, _, payload: own.observe(producer.name, payload),
        ),
    ]


def _add(api: FastAPI, site: Site, door: intake.Intake, operation: _Operation) -> None:
    name, shape, summary, answer = operation

    async def work(body: bytes, turn: Turn) -> Envelope:
        envelope, producer = await door.request(body, name, turn)
        reply = await answer(producer, envelope.destination, wire.value_of(envelope.payload))
        return await door.answer(envelope, reply)

    @api.post(f"/v1/{name}", **openapi.of_request(name, summary, shape))
    async def route(request: Request) -> Response:
        return _sealed(await site.serve(request, work))


def _sealed(envelope: Envelope) -> Response:
    return Response(wire.dump(envelope), media_type="application/json")
