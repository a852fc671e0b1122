"""What the gateway leaves open for a tool, given the contract that counts for it."""

from ..._contracts.calls import scope_of
from ..._contracts.choice import Choice
from ..._contracts.expressions import Unworkable
from ..._contracts.format import Replies
from ..._contracts.reading import of_send
from ..._core.dedup import retry_report as retries
from ..._core.dedup.dedup import Nature
from ..._core.dedup.retry_report import Exposure

_UNFORESEEN = (
    {"isError": True, "content": [{"type": "text", "text": "Something went wrong."}]},
    {"error": {"code": -32603, "message": "Something went wrong."}},
)


def exposure(choice: Choice) -> Exposure:
    contract = choice.contract
    if choice.misfit:
        return retries.MISFIT
    if contract.read_only:
        return retries.READ
    if contract.key:
        return retries.KEYED
    nature = Nature(choice.harmless, choice.closed_world)
    return retries.keyless(nature, contract.replay_window != 0, _leaves_errors(contract.replies))


def _leaves_errors(rules: Replies) -> bool:
    """Whether the rules say nothing of an error that their author has not foreseen."""
    try:
        seen = [of_send(rules, error, scope_of({}, "")).seen for error in _UNFORESEEN]
    except Unworkable:
        return True
    return "uncertain" in seen
