"""The time and the bytes that one server may take, and how asking it can end."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import anyio
import httpx2
from pydantic import ValidationError

from ..._contracts.files import LARGEST
from ..._core.errors import Error
from ..._core.records.identity import shorten

SERVER = "at hand"


class Unreached(Error):
    """Its text is a cause, with no subject and no full stop."""

    outcome = "failed"


class TimedOut(Unreached):
    outcome = "timed_out"


class Barred(Unreached):
    outcome = "refused"


class Bounds:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._bytes = timeout, 0
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._fault: Unreached | None = None

    def receive(self, chunk: bytes) -> None:
        self._bytes += len(chunk)
        if self._bytes > LARGEST:
            self.stop(Unreached(f"it sent more than the limit of {LARGEST:,} bytes"))

    def stop(self, fault: Unreached) -> NoReturn:
        """The SDK swallows some errors and reconnects, so raising one is not enough."""
        self._fault = self._fault or fault
        self._scope.cancel()
        raise fault

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever goes wrong inside leaves as `Unreached`."""
        try:
            with self._scope:
                yield
        except Exception as error:
            raise self._fault or Unreached(cause(error)) from None
        if self._fault or self._scope.cancelled_caught:
            raise self._fault or TimedOut(f"it did not finish within {self._timeout:g} s")


def innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def cause(error: BaseException) -> str:
    error = innermost(error)
    if isinstance(error, httpx2.HTTPStatusError):  # its text has the URL, which may hold a secret
        return f"it answered HTTP {error.response.status_code}"
    if isinstance(error, ValidationError):
        return f"its {error.title} is malformed"
    text = str(error).replace(f"The server {SERVER} ", "it ")
    return shorten(text.partition("\n")[0].removesuffix("."), 400) or type(error).__name__
