"""What is known of an effect. `changes` has what each record does to that."""

from collections.abc import Collection, Mapping

from ..records.pruned import Pruned
from ..records.types import Json
from ..workflow.mishap import CRASHES
from .contract import Contract
from .traces import Approval, Attempt, Look, Report, Suspicion

BARE = "\0call "  # starts a member that is a call outside any workflow, as no workflow's id can


class Effect:
    """One generation of a key, or the undo of one."""

    # The defaults live on the class, so that making and copying an effect touches few fields.
    outcome: str | None = None  # confirmed, refused or uncertain
    result: Json = None
    unstorable: str | None = None  # why the result could not be kept
    vouched = ""  # a person confirmed it, and its result is "given" by them or "missing"
    refusal: str = ""
    error: Json = None  # the provider's last refusal or error in full, if its tool keeps that
    dispute: str | None = None  # the evidence that contradicts an earlier conclusion
    attempts: tuple[Attempt, ...] = ()
    look: Look | None = None
    reports: tuple[Report, ...] = ()
    round = 0
    barred = False  # this round's id is spent: a void was asked for it, or its work removed
    partial = False
    completions: tuple[int, ...] = ()  # the attempts that were to carry out only what was missing
    listed: int | None = None  # how many rows the provider had, when that was last disputed
    troubled: float | None = None  # since when it has gone without an outcome
    decided_by: str | None = None
    undo: "Effect | None" = None
    resource: str | None = None
    approval: Approval | None = None
    confirmed_at = 0.0
    verified: bool | None = None  # of an undo: whether what it undoes is really gone
    reactions: tuple[str, ...] = ()
    lapsed: float | None = None  # when a reservation that could not be cancelled had run out
    suspicion: Suspicion | None = None
    deferred = False  # its next attempt waits for its tool, which is paused
    queued = False  # its first attempt has had to wait for its turn, and has no reply yet
    pruned: Pruned | None = None  # its arguments are gone, so it is never sent or undone
    prompted: float = 0.0  # when a person last asked for another look
    accepted_by: str | None = None  # who has accepted it as residue
    send_by: Mapping[str, float] = {}  # members that want it only if it can be sent by then
    tenant: str | None = None
    defaulted: Collection[str] | None = None  # what its call left to a default, if on record
    waiting: Mapping[str, int] = {}  # its calls with no key that await the outcome, with leases
    missed: Collection[str] = ()  # those whose callers never got it, as far as is known
    retried: Collection[str] = ()  # those of them whose place a later call has taken
    code = ""  # the version of the code that made the last attempt, unless that was the first
    losses: tuple[str, ...] = ()  # the same for each attempt in a row whose worker died
    reprieved = False  # it may have one more attempt all the same
    unlisted = 0  # committed workflows that share it, and that restatements have left out

    def __init__(
        self, id: str, contract: Contract, key: str | None, args: Json, member: str, at: float
    ) -> None:
        self.id = id
        self.contract = contract
        self.key = key
        self.args = args
        self.created = at
        self.sender = member
        # Who asked for it, and whether they want it sent: None is not yet, and False no longer.
        self.members: dict[str, bool | None] = {member: True}

    def copy(self) -> "Effect":
        twin = object.__new__(Effect)
        twin.__dict__ = self.__dict__.copy()
        twin.members = self.members.copy()
        if self.undo:
            twin.undo = self.undo.copy()
        return twin

    @property
    def wanted(self) -> bool:
        return any(self.members.values())

    @property
    def revocable(self) -> bool:
        """Whether an abort would undo it. A call outside any workflow keeps its effect for good."""
        return bool(self.contract.undo) and not any(m.startswith(BARE) for m in self.members)

    @property
    def doubts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.open]

    @property
    def erred(self) -> Attempt | None:
        """After such an attempt, it is neither sent again nor undone."""
        for attempt in self.attempts:
            if attempt.erred:
                return attempt
        return None

    @property
    def in_queue(self) -> bool:
        return self.queued and not self.attempts and self.state == "ready"

    @property
    def crashed(self) -> bool:
        """Whether another attempt would likely take another worker down."""
        return len(self.losses) >= CRASHES and bool(self.losses[-1]) and not self.reprieved

    @property
    def state(self) -> str:
        if self.dispute:
            return "disputed"
        if self.suspicion and self.quarantined:
            return "quarantined"
        if self.outcome == "confirmed":
            if self.verifying:
                return "verifying"
            if self.lapsed:
                return "undone"
            if self.undo and self.undo.state == "confirmed" and self.undo.verified is not False:
                return "undone"
        if self.outcome:
            return self.outcome
        if self.attempts and self.attempts[-1].seen is None and self.attempts[-1].proof is None:
            return "sending"
        if doubts := self.doubts:
            return "sending" if doubts[-1].seen is None else "unknown"
        if self.wanted:
            return "ready"
        return "parked" if None in self.members.values() else "dropped"

    @property
    def quarantined(self) -> bool:
        """Whether it, or else its undo, may have happened without the ledger knowing."""
        if self.suspicion is None or self.suspicion.seen == "clear":
            return False
        return not self.outcome or (self.outcome == "confirmed" and bool(self.contract.undo))

    @property
    def verifying(self) -> bool:
        return self.contract.verify and self.verified is None and self.outcome == "confirmed"

    @property
    def resolved(self) -> bool:
        if self.suspicion and self.quarantined:
            return False
        return not (self.dispute or self.verifying) if self.outcome else self.state == "dropped"

    @property
    def at_rest(self) -> bool:
        """Whether it is resolved, or waits for nothing but being wanted."""
        if self.resolved:
            return True
        return self.state == "parked" and not (self.approval and self.approval.by is None)

    @property
    def busy(self) -> bool:
        for attempt in self.attempts:
            if attempt.ended is None:
                return True
        return not self.resolved or (self.undo is not None and self.undo.busy)

    @property
    def is_residue(self) -> bool:
        """Whether it stands, or may, though nobody wants it and nothing will take it back."""
        if self.members or self.state not in ("confirmed", "uncertain"):
            return False
        return self.undo is None or self.undo.resolved or bool(self.erred)

    def deduplicated(self, attempt: Attempt) -> bool:
        """Whether the provider still knew this effect's id for as long as `attempt` could land."""
        closes = self.window_closes
        return closes is not None and attempt.round == self.round and attempt.until <= closes

    @property
    def window_closes(self) -> float | None:
        """When a call must be over for the provider to be sure to recognise its id."""
        if self.contract.dedupes_for is None:
            return None
        for attempt in self.attempts:
            if attempt.round == self.round and attempt.seen != "not_sent":
                return attempt.started + self.contract.dedupes_for - (self.contract.settles_in or 0)
        return None
