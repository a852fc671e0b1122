"""Writes to your own PostgreSQL, each in one transaction with the record of its effect id."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from .. import App, Invalid, Tool
from .._app.declare.tool_types import Duration, ToolOptions
from .._app.execute.calling import Script, like, play, play_async
from .._app.values.codec import Codec, annotation_of
from .._core.effect.contract import LONGEST, seconds
from .._ledger.connection import options as connection_options
from ._barrier import GRACE, QUEUE, Database, Write

__all__ = ["Postgres"]

_FIXED = ("dedupes_for", "idempotent", "settles_in", "read_only", "timeout")


class Postgres:
    """Makes tools of functions that write through `tx`, a psycopg connection in a transaction.

    At most `connections` of them run at once, each for up to `timeout`.
    """

    def __init__(
        self,
        app: App,
        url: str,
        *,
        timeout: Duration = 20,
        connections: int = 10,
    ) -> None:
        if not (isinstance(url, str) and url):
            raise Invalid("Give the URL of the database that the tools write to.")
        connection_options(url)
        if not 0.001 <= (limit := seconds("timeout", timeout)) <= 86400:
            raise Invalid("timeout must lie between a millisecond and a day.")
        if type(connections) is not int or connections < 1:
            raise Invalid("connections must be a whole number above zero.")
        self._app = app
        self._database = Database(url, limit, connections)
        # The barrier ends a call first, since only it can say that nothing was committed.
        whole = QUEUE + limit + GRACE + 5
        self._terms = {"dedupes_for": LONGEST, "timeout": whole, "wait": max(60, 2 * whole)}

    def migrate(self, *, grant_to: str | None = None) -> None:
        """Makes or upgrades the barrier's table, as the first write does if its role may."""
        self._database.migrate(grant_to)

    def close(self) -> None:
        """Closes the idle connections. A later write opens new ones."""
        self._database.close()

    def write(
        self, **options: Unpack[ToolOptions]
    ) -> Callable[[Callable[..., Any]], Tool[..., Any]]:
        """Like `app.tool`, with a `key`. The tool's undo, confirm and cancel take `tx` too."""
        if options.get("key") is None:
            raise Invalid("A write needs a key, so that a caller's repeat is known as one.")

        def declare(function: Callable[..., Any]) -> Tool[..., Any]:
            tool, write = self._declare(self._app.tool, options, function)

            async def void() -> Any:
                return await play_async(write.bar())

            tool.void(void if write.is_async else lambda: play(write.bar()))
            for role in ("undo", "confirm", "cancel"):
                setattr(tool, role, functools.partial(self._follow, getattr(tool, role)))
            result: Tool[..., Any] = tool
            return result

        return declare

    def _follow(self, register: Any, function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return functools.partial(self._follow, register, **options)
        # It needs no void: it is always wanted, so it is repeated until it is answered.
        return self._declare(register, options, function)[0]

    def _declare(
        self, register: Any, options: Mapping[str, Any], function: Any
    ) -> tuple[Any, Write]:
        name = options.get("name") or getattr(function, "__name__", "")
        if fixed := [option for option in _FIXED if option in options]:
            raise Invalid(f"{name} cannot have {fixed[0]}: the connector fills in its contract.")
        own = inspect.signature(function)
        if "tx" not in own.parameters:
            raise Invalid(f"{name} must take a parameter named tx: its transaction.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid(f"{name} is a generator, so calling it would do nothing. Return a value.")
        face = own.replace(parameters=[p for p in own.parameters.values() if p.name != "tx"])
        returns = annotation_of(function, "return")
        result = Codec(f"The result of {name}", returns, self._app._max_bytes)
        write = Write(self._database, name, function, result)

        def send(*args: Any, **kwargs: Any) -> Script[Any]:
            def handler(tx: Any) -> Any:
                bound = own.bind_partial()
                bound.arguments.update(face.bind(*args, **kwargs).arguments, tx=tx)
                return function(*bound.args, **bound.kwargs)

            return write.send(handler)

        sender = like(function, send)
        sender.__signature__ = face
        sender.__annotations__ = {k: v for k, v in sender.__annotations__.items() if k != "tx"}
        return register(sender, **self._terms | dict(options)), write
