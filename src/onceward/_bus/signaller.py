"""A workflow's signals to others, which are effects of one built-in tool."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._core.effect.contract import SIGNAL
from .._core.effect.evidence import Reply
from .._core.errors import Conflict, Invalid, Refused
from .._core.records.identity import Request, key_text
from .._core.workflow.signals import Sending
from .._runtime.ports import Cancel, Order
from .._runtime.workflow import signals

if TYPE_CHECKING:
    from .bus import Bus


def request(sending: Sending, keyed: bool) -> Request:
    id, name, key, payload, _, too_early = sending
    args = {"workflow_id": id, "name": name, "key": key if keyed else None, "payload": payload}
    own = key_text(SIGNAL.tool, [id, name, key]) if keyed else None
    return Request(SIGNAL, own, args | {"too_early": too_early}, ("too_early",))


class Signaller:
    """Every worker has this tool. The other workflow is its provider, and deduplicates for good."""

    bus: "Bus"
    contract = SIGNAL
    undo_code = None

    def __init__(self, app: str) -> None:
        self._app = app

    def can(self, hook: str, live: Any) -> bool:
        return hook == "send"

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        async def send() -> None:
            if not order.may_start():
                return done(Reply("not_sent", "its worker's lease had lapsed"), None)
            key = order.args["key"] or order.sent_id
            sending = Sending(**order.args | {"key": key, "by": self._app})
            try:
                await signals.send(self.bus.store, self._app, sending)
            except (Conflict, Invalid) as error:
                done(Reply("refused", str(error), stored=True), Refused(str(error)))
            except Exception as error:
                done(Reply("unknown", str(error)), error)
            else:
                done(Reply("confirmed"), None)

        self.bus.tasks.spawn(send())
        return lambda: None  # its write may be under way, so it is left to end
