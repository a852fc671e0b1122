"""A workflow's messages, which its commit releases as effects of one built-in tool."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._core.effect.contract import POST
from .._core.effect.evidence import Reply
from .._core.errors import Conflict, Refused
from .._core.messaging.message import Letter
from .._core.records.identity import Request, key_text
from .._runtime.ports import Cancel, Order

if TYPE_CHECKING:
    from .bus import Bus


def request(letter: Letter) -> Request:
    args = {name: getattr(letter, name) for name in ("destination", "key", "payload", "ordered")}
    return Request(POST, key_text(POST.tool, [letter.destination, letter.key]), args)


class Poster:
    """Every worker has this tool. The bus is its provider, and deduplicates for good."""

    bus: "Bus"
    contract = POST
    undo_code = None

    def __init__(self, app: str) -> None:
        self._app = app

    def can(self, hook: str, live: Any) -> bool:
        return hook == "send"

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        async def post() -> None:
            if not order.may_start():
                return done(Reply("not_sent", "its worker's lease had lapsed"), None)
            try:
                id = await self.bus.send(Letter(self._app, **order.args))
            except Conflict as conflict:
                done(Reply("refused", str(conflict), stored=True), Refused(str(conflict)))
            except Exception as error:
                done(Reply("unknown", str(error)), error)
            else:
                done(Reply("confirmed", "", id), id)

        self.bus.tasks.spawn(post())
        return lambda: None  # its write may be under way, so it is left to end
