"""Where the gateway's two halves meet: the one that speaks MCP, and the gate that guards writes.

Everything here is JSON as it is on the wire. A reply is a result of `tools/call`, or
`{"error": {"code": ..., "message": ...}}` for a JSON-RPC error that the server itself gave.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ..._contracts.format import TIMEOUT, ToolContract
from ..._core.records.types import Json

# Takes the arguments and the `_meta`. It makes one request at most, has no timeout of its own, and
# gives the reply. A new server's rounds of `input_required` count as one request. It raises
# `NotSent` if the request cannot have left. If the response proves that it was not carried out, as
# an HTTP 401 does, it raises `Refused` for a write (whose `_meta` has `onceward/key`) and `NotSent`
# for a read. All else is unknown.
Send = Callable[[dict[str, Json], dict[str, Json]], Awaitable[Json]]
# Shows the person at the client a form (a message, and a schema), and gives what they accepted.
# It gives None if they declined, did not answer or left.
Ask = Callable[[str, Json], Awaitable[Json | None]]


class Server(Protocol):
    """An upstream server."""

    @property
    def listed(self) -> Mapping[str, Json]:
        """Its tools by name, as last listed. A new mapping whenever they may have changed."""

    async def ready(self) -> None:
        """Starts or reconnects it if need be, and brings `listed` up to date. Raises `NotSent`."""

    async def call(self, tool: str, arguments: dict[str, Json], meta: dict[str, Json]) -> Json:
        """A `Send` on no client's behalf, as for a lookup or an undo.

        It raises `NotSent` in place of `Refused`, so that it is tried again.
        """


class Workspaces(Protocol):
    """A server's further processes, each of which works in one workflow's copy of a folder."""

    folder: Path

    def is_for(self, args: dict[str, Json]) -> bool: ...

    async def call(self, copy: Path, tool: str, args: dict[str, Json], meta: Json) -> Json: ...

    async def stop(self, only_ended: bool = False) -> None: ...


class Fronted(NamedTuple):
    """A server, and what the user has said of it."""

    server: Server
    name: str  # scopes its keys, and the order of its writes; as `checked_name` allows
    place: str  # a digest of all that says which server it really is; empty if the user named it
    contracts: Mapping[str, ToolContract]
    timeout: float = TIMEOUT
    program: str = ""  # a word for its program or host. Two servers with the same may be one.
    formerly: Sequence[str] = ()  # what else the ledger may have this very server under
    workspaces: Workspaces | None = None


class Incoming(NamedTuple):
    """A client's `tools/call`. Cancelling the task that waits for it says that the client left."""

    client: str  # its token's name, else the name that it gives itself
    tool: str  # as its server names it
    arguments: dict[str, Json]
    meta: dict[str, Json]  # without the protocol's own entries
    send: Send  # with this client's progress and elicitation, for as long as it is there
    ask: Ask | None = None  # None if nobody can be asked
    # Takes a function to call if the client cancels, which it may do while the reply is on its way.
    on_cancel: Callable[[Callable[[], None]], None] = lambda note: None


class Rules(NamedTuple):
    """The user's settings for the gate."""

    app: str = "mcp"
    replay_window: float = 60.0
    workflows: bool = False
    require: Sequence[str] = ()
    deadline: float = 3600.0  # of a workflow that nobody comes back to
    lease: float = 5.0
