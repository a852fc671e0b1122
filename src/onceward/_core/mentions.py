"""What the ledger keeps of an agent's conversation: which call was bound to which effect."""

from typing import NamedTuple

from .message import Plain
from .records import Fact, Json

CONVERSATION = "series:agents:"  # starts the name of such a stream


class Mention(NamedTuple):
    """A point in an agent's conversation at which a call was bound to an effect."""

    effect_id: str
    tool: str
    fingerprint: str
    turn: str
    step: int
    said: str  # a digest of the call as the model wrote it
    how: str  # asked for; heard of its outcome; or told of it, instead of being sent
    call: str = ""  # a digest of its id and its wording
    inner: tuple[tuple[str, int, str], ...] = ()  # the turn, step and wording in each sub-agent


class Mentions(Plain):
    mentions: tuple[Mention, ...] = ()

    def _on_mentioned(self, body: dict[str, Json], fact: Fact) -> None:
        mention = Mention(fact.record.effect_id, **body)
        self.mentions += (mention._replace(inner=tuple((a, b, c) for a, b, c in mention.inner)),)
