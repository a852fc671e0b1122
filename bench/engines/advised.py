"""One try at a call, as idempotent as its provider allows. The engine does the retrying."""

from bench.engines.scenario import Shop, kind_of
from onceward._lab.chaos.provider import Answer

# Both engines default to three, which at these fault rates would give good orders up.
ATTEMPTS = 10
LONGEST_PAUSE = 2.0


class Declined(Exception):
    pass


class Transient(Exception):
    pass


async def attempt(shop: Shop, action: str, order: str, undoes: int | None, number: int) -> int:
    """Returns the receipt. `number` is the engine's count of tries, from 1."""
    key = f"{order}.{action}"
    if kind_of(order) == "lookup":
        # Before the first try too, since that may be a re-run after a crash.
        if (found := await shop.lookup(action, order, key)).status != "absent":
            return _receipt(found)
    elif kind_of(order) == "voidable":
        # A void bars its id for good, so each try needs one of its own.
        for earlier in range(1, number):
            if (found := await shop.void(action, order, f"{key}.{earlier}")).status != "absent":
                return _receipt(found)
        key = f"{key}.{number}"
    return _receipt(await shop.send(action, order, key, undoes))


def _receipt(answer: Answer) -> int:
    if answer.receipt is None:
        raise Declined if answer.status == "declined" else Transient(answer.status)
    return answer.receipt
