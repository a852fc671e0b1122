"""The records of a workflow's stream. Those that are about an effect name it."""

from collections.abc import Sequence
from typing import NotRequired, Required, TypedDict

from .kind import By, Empty, Kind
from .types import Json


class Start(TypedDict, total=False):
    """What a beginning has beside what its caller asks for."""

    run: Required[str | None]  # the claim; None leaves it for any worker
    deadline: float
    parent: str
    parent_run: int
    not_before: float


class Begun(Start, total=False):
    app: Required[str]
    id: Required[str]
    name: Required[str | None]  # None for a block
    args: Json
    defaulted: list[str]
    policy: Json
    keyed: bool
    secret: list[str]
    tenant: str
    namesake: str
    version: int


class Claimed(TypedDict, total=False):
    run: Required[str | None]
    code: str
    deadline: float
    policy: Json


class Suspended(TypedDict, total=False):
    seen: list[str]  # the slots whose outcomes a block's turn was given
    turn_over: bool
    resume_at: float
    cut_short: str
    fault: str
    snag: Sequence[str]  # a `WorkflowHold`
    waiting: Sequence[str]
    mishap: Json
    forget: list[str]
    let_go: list[str]
    waits: list[str]  # the slots of those that its code is in
    queued: bool  # the effect that it names only waits for its turn


class Slot(TypedDict):
    slot: str


class Asked(Slot, total=False):
    keyless: Required[bool]
    undoable: bool
    part: str
    after: int
    in_branch: bool


class Staged(Slot):
    name: str
    contract: Json
    key: str | None
    args: Json
    defaulted: list[str]
    resource: NotRequired[str]
    approval: NotRequired[str]
    part: NotRequired[str]
    tenant: NotRequired[str]
    fixed: NotRequired[list[str]]


class Failure(TypedDict, total=False):
    """What a step has ended in, instead of a value."""

    refusal: str
    failure: Json


class Step(Slot, Failure):
    value: Json
    part: NotRequired[str]
    name: NotRequired[str]


class Waits(Slot, total=False):
    name: str  # of a signal
    reply: str  # the id of an ask
    until: float
    span: float
    part: str
    in_branch: bool
    within: list[str]


class Woke(Slot, total=False):
    signal: int  # the number of the one that it takes


class Signalled(By, total=False):
    name: Required[str]
    key: Required[str]
    payload: Required[Json]
    app: str  # with the id, if the workflow has not begun
    id: str
    to: str
    at: float


class Wants(TypedDict):
    resource: str


class Read(Slot, Wants):
    read: str
    version: int
    part: str
    asks: int


class Stale(Slot, Wants):
    message: str
    mark: int
    part: str


class Behind(TypedDict):
    on: str
    number: int


class Upheld(TypedDict):
    on: list[str]  # the effects of others that the commit rests on


class Pledged(TypedDict):
    to: str


class Part(TypedDict):
    part: str


class Entered(Part):
    parent: str
    id: NotRequired[str]
    name: NotRequired[str]
    version: NotRequired[int]


class Outcome(TypedDict, total=False):
    result: Json
    unstorable: str | None
    excused: list[str]


class Returned(Part, Outcome, total=False):
    checked: str


class Discarding(Part):
    cause: Json


class Aborting(TypedDict, total=False):
    cause: Required[Json]
    undecided: bool
    by: str  # it was aborted from outside
    signals: list[Signalled]  # those of a nested workflow that no run has taken


class Aborted(TypedDict, total=False):
    residue: list[Json]
    exposed: list[Json]


class Marked(TypedDict):
    secret: list[str]


class Cleared(Slot, By):
    then: str


class Continued(By):
    slots: list[str]
    renamed: dict[str, str]


# Who runs it.
BEGUN = Kind[Begun]("begun")
CLAIMED = Kind[Claimed]("claimed")
SUSPENDED = Kind[Suspended]("suspended")
STOPPING = Kind[Empty]("stopping")
DISPUTED = Kind[Empty]("disputed")
AWAITED = Kind[By]("awaited")
MARKED = Kind[Marked]("marked")

# What its code does.
ASKED = Kind[Asked]("asked")
STAGED = Kind[Staged]("staged")
UNSTAGED = Kind[Slot]("unstaged")
STEP = Kind[Step]("step")
WORKSPACE = Kind[dict[str, Json]]("workspace")  # the fields of an `Opened`
CHECKED = Kind[Empty]("checked")
ENTERED = Kind[Entered]("entered")
RETURNED = Kind[Returned]("returned")
DISCARDING = Kind[Discarding]("discarding")
DISCARDED = Kind[Part]("discarded")

# What it waits for.
WAITS = Kind[Waits]("waits")
WOKE = Kind[Woke]("woke")
UNWAITED = Kind[Slot]("unwaited")
SIGNALLED = Kind[Signalled]("signalled")

# What it rests on.
READ = Kind[Read]("read")
WANTS = Kind[Wants]("wants")
STALE = Kind[Stale]("stale")
DEPENDS = Kind[dict[str, Json]]("depends")  # the fields of a `Dependency`
BEHIND = Kind[Behind]("behind")
UPHELD = Kind[Upheld]("upheld")
PLEDGED = Kind[Pledged]("pledged")

# How it ends.
COMMITTING = Kind[Outcome]("committing")
RELEASED = Kind[Empty]("released")
COMMITTED = Kind[Outcome]("committed")
ABORTING = Kind[Aborting]("aborting")
WITHDREW = Kind[Empty]("withdrew")
LEFT = Kind[Empty]("left")
ABORTED = Kind[Aborted]("aborted")
RESIDUE = Kind[Aborted]("residue")

# What a person says.
CLEARED = Kind[Cleared]("cleared")
CONTINUED = Kind[Continued]("continued")
