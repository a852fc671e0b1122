"""The console's home."""

from fastapi import APIRouter, Response

from .frame import Visiting

routes = APIRouter()


@routes.get("/")
async def inbox(visit: Visiting) -> Response:
    return visit.page("base.html")
