"""For tool authors: a barrier in your own transaction, served over MCP or HTTP."""

import importlib
from typing import TYPE_CHECKING, Any

from .._core.errors import Misconfigured
from .._extras import install_command

if TYPE_CHECKING:
    from ._asgi import Service
    from ._barrier import Barrier
    from ._mcp import Server
    from ._operations import Write

__all__ = ["Barrier", "Server", "Service", "Write"]

_HOMES = {"Barrier": "_barrier", "Server": "_mcp", "Service": "_asgi", "Write": "_operations"}


def _load(name: str) -> Any:
    """Imports on first use, so that a service needs no MCP package."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    except ModuleNotFoundError as error:
        extra = "mcp" if name == "Server" else "kit"
        raise Misconfigured(
            f"onceward.kit.{name} needs an extra: {install_command(extra)}"
        ) from error


if not TYPE_CHECKING:
    __getattr__ = _load
