"""The records of a key's stream. Each names its effect, or the undo of that."""

from typing import NotRequired, Required, TypedDict

from .kind import By, Empty, Kind
from .types import Json


class Joined(By, total=False):
    approval: str  # why a person must approve it first
    fixed: list[str]  # the arguments that the approver cannot correct
    conversation: str
    notify: bool
    waits: bool  # it is a call with no key, whose retry joins it if it misses the outcome
    retries: str  # the call that has
    secret: list[str]
    parked: bool  # it is not to be sent for this member yet
    checked: bool
    send_by: float


class Intent(Joined, total=False):
    app: Required[str]
    contract: Required[Json]
    key: Required[str | None]
    args: Required[Json]
    defaulted: list[str]
    resource: str
    tenant: str
    until: float  # it is the first attempt too


class Attempt(TypedDict, total=False):
    until: Required[float]  # by when its call is over
    completes: bool
    code: str


class Extended(TypedDict):
    attempt: int
    until: float
    idle: bool


class Result(TypedDict, total=False):
    result: Json
    unstorable: str


class Seen(Result):
    """What a provider has said."""

    seen: str
    note: NotRequired[str]
    error: NotRequired[Json]


class Proof(TypedDict, total=False):
    """What that shows of the attempts that were in doubt."""

    closes: list[int]
    proof: str
    dispute: str


class Evidence(Seen, Proof):
    pass


class Observed(Evidence):
    attempt: int
    ended: float | None
    retry_after: NotRequired[float]
    misfit: NotRequired[bool]
    lost: NotRequired[bool]  # its worker has died


class Looked(Evidence):
    hook: str
    began: float


class Reported(Evidence):
    message: str
    producer: str
    round: int


class Verified(Seen, total=False):
    gone: bool
    by: str


class Surveyed(Seen, total=False):
    began: float
    by: str


class Listed(TypedDict):
    rows: int
    source: str
    dispute: str
    by: NotRequired[str]


class Decided(By, total=False):
    happened: Required[bool]
    result: Json
    undo_in_doubt: bool
    strays: bool  # the word does not cover attempts that may yet land
    source: str


class Approved(By, total=False):
    until: float
    args: Json


class Denied(By):
    reason: str


class Remark(By):
    note: str


class Withdrawn(By, total=False):
    decided_by: str


class Suspected(TypedDict):
    began: float
    since: float
    until: float
    blind: bool


class Noted(TypedDict, total=False):
    by: str  # a workflow that is held on it
    of: str  # a conversation
    paused: bool


class Continued(TypedDict, total=False):
    by: str


class Amended(TypedDict):
    contract: Json


class Misfit(TypedDict):
    why: str


class Lapsed(TypedDict):
    at: float


# Who wants it.
INTENT = Kind[Intent]("intent")
JOINED = Kind[Joined]("joined")
AWAITED = Kind[By]("awaited")
MISSED = Kind[By]("missed")
HEARD = Kind[By]("heard")
NOTED = Kind[Noted]("noted")
WITHDRAWN = Kind[Withdrawn]("withdrawn")
LEFT = Kind[By]("left")

# What a worker does.
ATTEMPT = Kind[Attempt]("attempt")
EXTENDED = Kind[Extended]("extended")
DEFERRED = Kind[Empty]("deferred")
QUEUED = Kind[Empty]("queued")
UNQUEUED = Kind[Empty]("unqueued")
AMENDED = Kind[Amended]("amended")
VOIDING = Kind[Empty]("voiding")
UNDOING = Kind[Empty]("undoing")
MISFIT = Kind[Misfit]("misfit")

# What is learnt of it.
OBSERVED = Kind[Observed]("observed")
LOOKED = Kind[Looked]("looked")
REPORTED = Kind[Reported]("reported")
VERIFIED = Kind[Verified]("verified")
LISTED = Kind[Listed]("listed")
LAPSED = Kind[Lapsed]("lapsed")
SUSPECTED = Kind[Suspected]("suspected")
SURVEYED = Kind[Surveyed]("surveyed")

# What a person says.
DECIDED = Kind[Decided]("decided")
APPROVED = Kind[Approved]("approved")
DENIED = Kind[Denied]("denied")
CONTINUED = Kind[Continued]("continued")
PROMPTED = Kind[By]("prompted")
ACCEPTED = Kind[Remark]("accepted")
REACTED = Kind[Remark]("reacted")
