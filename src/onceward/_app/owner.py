"""An app, as what is declared on it needs it."""

from collections.abc import Mapping
from typing import Any, Protocol

from .._runtime.session import Session
from .declare.version import Version
from .execute.runner import Runner
from .values.codec import Codec


class Owner(Protocol):
    name: str
    _max_bytes: int
    _payloads: Codec
    _replies: Codec
    _signals: Codec
    _version: Version

    @property
    def _tools(self) -> Mapping[str, Any]: ...

    @property
    def _workflows(self) -> Mapping[str, Any]: ...

    def _add_tool(self, declared: Any) -> None: ...

    def _host(self) -> Runner: ...

    def _session(self) -> Session: ...
