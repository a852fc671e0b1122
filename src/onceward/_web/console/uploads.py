"""Receives a form that has a file, under the same checks as any other form."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

from fastapi import Depends, Request
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from . import frame
from .frame import Visit

LARGEST = 20 << 20
TOO_LARGE = (
    f"The file is larger than the limit of {LARGEST >> 20} MiB. Export fewer columns, or use "
    "`onceward reconcile`."
)
MOST_FIELDS = 10
FRAMING = 16 << 10  # the fields, and the headers of each part

_arriving = asyncio.Semaphore(4)


class Upload(NamedTuple):
    visit: Visit
    name: str  # empty if no file was chosen
    data: bytes


class _Parser(MultiPartParser):
    spool_max_size = LARGEST + FRAMING  # so that customers' data reaches no disk


class _Fields(Request):
    """Shows the frame the text fields as a plain form, and keeps the file aside.

    So the frame's checks of the session, the time taken and the token hold here too.
    """

    def __init__(self, request: Request) -> None:
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-length"]
        request.scope.setdefault("state", {})  # shared, for the page that tells of an error
        super().__init__({**request.scope, "headers": headers})
        self._request = request
        self.file = "", b""

    async def stream(self) -> AsyncGenerator[bytes, None]:
        await frame.admitted(self.state.visit)  # nothing is read for a viewer
        _require_size(int(self._request.headers.get("content-length", 0)) - FRAMING)
        async with _arriving:
            form = await self._parse()
        if isinstance(file := form.get("file"), UploadFile):
            self.file = file.filename or "", await file.read()
        await form.close()
        _require_size(len(self.file[1]))
        yield urlencode([pair for pair in form.multi_items() if type(pair[1]) is str]).encode()

    async def _parse(self) -> FormData:
        headers = self._request.headers
        try:
            if not headers.get("content-type", "").startswith("multipart/form-data"):
                raise MultiPartException("It must be multipart/form-data.")
            parser = _Parser(headers, self._chunks(), max_files=1, max_fields=MOST_FIELDS)
            return await parser.parse()
        except MultiPartException as error:
            raise HTTPException(400, f"The form cannot be read. {error.message}") from None

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in self._request.stream():
            _require_size((size := size + len(chunk)) - FRAMING)
            yield chunk


def _require_size(size: int) -> None:
    if size > LARGEST:
        raise HTTPException(413, TOO_LARGE)


async def _received(request: Request) -> Upload:
    fields = _Fields(request)
    return Upload(await frame.admitted(await frame.signed_in(fields)), *fields.file)


Uploading = Annotated[Upload, Depends(_received)]
