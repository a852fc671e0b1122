"""What the ledger keeps of an agent's conversation: which call was bound to which effect."""

from typing import ClassVar, Literal, NamedTuple

from ..records.plain import Changes, Plain
from ..records.types import Fact, Json, Record

CONVERSATION = "series:agents:"  # starts the name of such a stream

How = Literal["asked", "heard", "told", "warned", "declined", "doubted", "again", "held", "ended"]


class CallBinding(NamedTuple):
    """A point in an agent's conversation at which a call met an effect.

    | `asked`              | The call is that effect.                                       |
    | `heard`              | The model was given its outcome.                               |
    | `told`, `warned`     | The call was turned back, as it may be that one in other words. |
    | `declined`, `doubted`| The call repeats that one, and was not sent.                   |
    | `again`              | The model has said that it means to repeat that one.           |
    | `held`               | The call paused its run, for something other than an approval. |
    | `ended`              | A run came to its end after this point.                        |
    """

    effect_id: str
    tool: str
    fingerprint: str
    turn: str  # a digest of the history up to the user's request
    step: int  # the model's responses since then, as far as the history shows them
    said: str  # a digest of the call as the model wrote it
    how: How
    call: str = ""  # a digest of its id and its wording
    inner: tuple[tuple[str, int, str], ...] = ()  # the turn, step and wording in each sub-agent
    request: str = ""  # the id of the user's request, if it has one
    response: int = 0  # the number of its response within that request, if they are counted
    tenant: str = ""
    token: str = ""  # a digest of the call's idempotency tokens
    error: str = ""  # the outcome heard was one: harmless, deliberate or unexplained
    owner: str = ""  # the tenant of the whole run, which need not be that of the effect
    run: str = ""  # tells the runs of a sub-agent apart, where `inner` cannot

    def record(self) -> Record:
        body = self._asdict()
        body["inner"] = [list(level) for level in self.inner]
        return Record("mentioned", body.pop("effect_id"), body)


class CallBindings(Plain):
    mentions: tuple[CallBinding, ...] = ()

    def _on_mentioned(self, body: dict[str, Json], fact: Fact) -> None:
        mention = CallBinding(fact.record.effect_id, **body)
        self.mentions += (mention._replace(inner=tuple((a, b, c) for a, b, c in mention.inner)),)

    CHANGES: ClassVar[Changes] = {"mentioned": _on_mentioned}
