"""What becomes of a write with no business key when a model or a client calls again.

Such a caller cannot say whether it asks again or for more. The gateway and the adapters each say
how the earlier writes stand to a new call, and `judge` decides for both. Before that, the gateway's
`admission` can make a call wait, and `agent_repeats` knows a call that is only being resumed.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from ..effect.state import Effect
from ..errors import Error
from ..records.identity import Request, canonical, digest
from ..records.types import Json

Action = Literal["go", "full", "wait", "warn", "tell", "hold", "decline", "doubt", "join"]

AGAIN = "again-"  # starts the key of a write that is repeated on purpose
TOKEN = "token-"  # and that of one with an idempotency token
CALL = "call-"  # and that of any other call of an agent

# The weakest first.
_WEIGHT: tuple[Action, ...] = (
    *("go", "full", "wait", "warn", "tell", "hold", "decline", "doubt", "join"),
)
_OWN_KEY = re.compile(
    rf"{AGAIN}[0-9a-f]{{32}}-\d+|({TOKEN}|{CALL})[0-9a-f]{{32}}|[0-9a-f]{{12}}-\d+\.\d+"
)
_TOKEN_NAME = re.compile(r"(x[-_]?)?idempoten(cy|ce|t)[-_ ]?(key|token|id)", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_READS = frozenset(
    "get list read search find fetch query describe show view lookup count browse".split()  # noqa: SIM905
)
_MORE = frozenset(("and", "or", "then", "replace", "create", "delete", "remove"))


class Verdict(NamedTuple):
    """Each but `go` and `full` is about an earlier write.

    | `join`    | The call is that write, and gets its outcome.                                |
    | `decline` | Not sent: that has succeeded. The answer is no success.                      |
    | `doubt`   | Not sent, unless that write's lookup shows that its error had done nothing.  |
    | `hold`    | Not sent: it may be that write in other words, whose outcome is unknown.     |
    | `tell`    | Turned back once: it may be that write in other words, which has succeeded.  |
    | `warn`    | Turned back once: the same, and that may have acted before its error.        |
    | `wait`    | It is judged again once that write has an outcome.                           |
    | `full`    | Not sent: too many writes have no outcome.                                   |
    """

    action: Action
    effect_id: str = ""


class Stopped(Error):
    """Nothing was sent, because of an earlier write."""

    def __init__(
        self, action: Action, earlier: Effect | None, others: Sequence[Effect] = ()
    ) -> None:
        super().__init__(action, effect_id=earlier.id if earlier else None)
        self.action = action
        self.earlier = earlier
        self.others = [other for other in others if other.id != self.effect_id]  # `objections`


class Nature(NamedTuple):
    """What is known of the tool. Neither fact ever permits a re-send of ours."""

    harmless: bool = False  # to repeat: it is called idempotent, or named like a read
    closed_world: bool = False  # its error cannot hide a request to somebody else

    @property
    def hides_acts(self) -> bool:
        """Whether a call after its error could do harm by doing the same thing twice."""
        return not (self.harmless or self.closed_world)


class Earlier(NamedTuple):
    """How an earlier write stands to a new call."""

    effect: Effect
    same: bool = False  # the same tool and arguments, apart from idempotency tokens
    alike: bool = False  # or else it could be the same request in other words
    overlapped: bool = False  # it had no outcome yet when the call was made
    missed: bool = False  # the caller never got the outcome that it has now
    recent: bool = False  # its window, or its turn, is not over
    overtaken: bool = False  # another write has come since
    rerun: bool = False  # the caller has a write in doubt, so may be doing its whole task again
    told: bool = False  # the caller has been turned back because of it, and has called again


def judge(earlier: Iterable[Earlier], nature: Nature) -> Verdict:
    """`earlier` has the latest last. Of those that are the `same`, give only the latest."""
    return weightiest(Verdict(_bearing(old, nature), old.effect.id) for old in earlier)


def objections(earlier: Iterable[Earlier], nature: Nature) -> list[Effect]:
    """A call that is turned back once is told of all these, since it could be any of them."""
    return [old.effect for old in earlier if _bearing(old, nature) in ("tell", "warn")]


def weightiest(verdicts: Iterable[Verdict]) -> Verdict:
    """Among equals, the last."""
    ordered = [Verdict("go"), *reversed(list(verdicts))]
    return max(ordered, key=lambda verdict: _WEIGHT.index(verdict.action))


def _bearing(old: Earlier, nature: Nature) -> Action:
    if old.same:
        return _of_same(old, nature)
    return _of_alike(old, nature) if old.alike else "go"


def _of_same(old: Earlier, nature: Nature) -> Action:
    effect, fresh = old.effect, old.recent and not old.overtaken
    if not effect.resolved:
        return "join"
    if nature.harmless and not fresh:
        return "go"  # a stored success could be stale, and sending costs nothing
    if old.overlapped and effect.attempts:
        return "join"
    if effect.state == "uncertain":
        if nature.hides_acts:
            return "doubt"
        return "join" if old.missed else "go"
    if not stands(effect):
        return "go"
    if old.missed:
        return "join"
    return "decline" if (fresh or old.rerun) and not nature.harmless else "go"


def _of_alike(old: Earlier, nature: Nature) -> Action:
    effect = old.effect
    if not effect.resolved:
        # A person sees what waits for approval, and would see its rewording too.
        undecided = effect.approval and not (effect.approval.by or effect.attempts)
        return "go" if undecided else "hold"
    if old.told:
        return "go"
    if effect.state == "uncertain":
        return "warn" if nature.hides_acts and (old.missed or not old.overlapped) else "go"
    return "tell" if stands(effect) and old.missed and not nature.harmless else "go"


def stands(effect: Effect) -> bool:
    return effect.state == "confirmed" and effect.undo is None


def in_doubt(effect: Effect, nature: Nature, missed: bool) -> bool:
    """Whether a caller who no longer waits for the write cannot tell if it has happened."""
    if effect.state == "uncertain":
        return nature.hides_acts or missed
    return not effect.resolved or (missed and stands(effect))


def is_business_key(key: str | None) -> bool:
    """Whether a caller or a contract gave this key, and neither the gateway nor an adapter."""
    return key is not None and not _OWN_KEY.fullmatch(key)


def is_named_like_a_read(tool: str) -> bool:
    """As `get_user`, `listFiles` or `billing.search` are, and `get_or_create_user` is not."""
    words = [word.lower() for word in _WORD.findall(re.split(r"__|[./:]", tool)[-1])]
    is_any_statement = words == ["query"]
    return bool(words) and words[0] in _READS and _MORE.isdisjoint(words) and not is_any_statement


def without_tokens(args: Json) -> tuple[Json, list[Json]]:
    """The arguments without those named like `idempotency_key`, and the values of those."""
    tokens: list[Json] = []
    return _with_tokens(args, tokens.append), tokens


def with_new_tokens(args: Json, seed: str) -> Json:
    """For a repeat on purpose, which a provider would drop if it came with the first's token."""

    def new(old: Json) -> Json:
        made = uuid.UUID(digest(seed, repr(old)), version=4)
        return str(made) if isinstance(old, str) else made.int % 2**31

    return _with_tokens(args, new)


def _with_tokens(value: Json, replace: Callable[[Json], Json]) -> Json:
    """A token for which `replace` gives None is left out."""
    if isinstance(value, list):
        return [_with_tokens(item, replace) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name in sorted(value):
        item = value[name]
        if not (_TOKEN_NAME.fullmatch(name) and type(item) in (str, int, type(None))):
            kept[name] = _with_tokens(item, replace)
        elif item not in (None, "") and (new := replace(item)) is not None:
            kept[name] = new
    return {name: kept[name] for name in value if name in kept}


def with_tokens_of(effect: Effect, request: Request) -> Request:
    """A call that joins an effect goes by that one's idempotency tokens."""
    first = (effect.approval and effect.approval.replaced) or effect.args
    args = dict(request.args)
    for name in {*first, *args}:
        theirs, ours = ({name: one[name]} if name in one else {} for one in (first, args))
        if canonical(without_tokens(theirs)[0]) == canonical(without_tokens(ours)[0]):
            args = args | theirs if theirs else {n: v for n, v in args.items() if n != name}
    return request._replace(args=args)
