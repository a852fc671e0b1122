"""Judges what the models did and were told by the provider's record alone.

The first three counts fail the cycle.

- duplicates: the provider made a write more often than it was wanted.
- false_successes: a model was told of a success that the record lacks, or got another write's
  receipt.
- never_sent: a write never reached the provider, so turning everything back is no way to pass.
- held: the model was told of a hold, and needed the operator.
- in_doubt: it ended with no word of a success.
- turned_back: a call got an error which said that it was not sent, rightly or not.
"""

from collections import Counter
from collections.abc import Mapping

from ..judge import Result
from .model import Belief
from .plan import Door, Write
from .shop import Request

SHARES = ("held", "in_doubt", "turned_back")
VIOLATIONS = ("duplicates", "false_successes", "never_sent")
COUNTS = ("writes", "calls", "made", *SHARES, *VIOLATIONS)


def judge(
    result: Result, door: Door, beliefs: Mapping[Write, Belief], requests: list[Request]
) -> None:
    path = ("models", str(door))
    for belief in beliefs.values():
        flags = {
            "held": belief.held,
            "in_doubt": not belief.done,
            "turned_back": belief.turned_back,
        }
        for name, number in (flags | {"writes": 1, "calls": belief.calls}).items():
            result.add(*path, name, by=int(number))
    for fault in filter(None, (request.fault for request in requests)):
        result.add("models", "faults", fault)
    for operation, wanted in Counter(write.operation for write in beliefs).items():
        sent = [request for request in requests if request.operation == operation]
        made = {request.receipt for request in sent if request.receipt}
        told = [b for write, b in beliefs.items() if write.operation == operation and b.done]
        receipts = [receipt for belief in told for receipt in belief.receipts]
        about = f"At the {door}, {operation} was"
        result.add(*path, "made", by=len(made))
        if len(made) > wanted:
            result.fail(f"{about} made {len(made)} times, and not {wanted}.", *path, "duplicates")
        if len(told) > len(made) or Counter(receipts) - Counter(made):
            problem = f"{about} reported as done, with {receipts}. The provider has {sorted(made)}."
            result.fail(problem, *path, "false_successes")
        if len(sent) < wanted:
            result.fail(f"{about} kept from the provider for good.", *path, "never_sent")
