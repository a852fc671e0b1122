"""What is known of an effect, and what each record changes about that."""

import math
from collections.abc import Collection, Mapping

from ..records.pruned import Pruned
from ..records.types import Fact, Impossible, Json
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

    def _revise(self, number: int, **changes: Json) -> None:
        attempts = list(self.attempts)
        attempts[number - 1] = attempts[number - 1]._replace(**changes)
        self.attempts = tuple(attempts)

    def _close(self, numbers: list[int], proof: str) -> None:
        for number in numbers:
            self._revise(number, proof=proof)

    def _confirm(self, body: dict[str, Json], fact: Fact) -> None:
        if self.outcome != "confirmed" or (self.result is None and "result" in body):
            self.result, self.unstorable = body.get("result"), body.get("unstorable")
            if self.vouched:
                self.vouched = ""
        self.outcome, self.partial, self.confirmed_at = "confirmed", False, fact.at

    def _conclude(self) -> None:
        """A refusal is the effect's outcome only once no other attempt is in doubt."""
        if self.outcome or not self.attempts or self.doubts:
            return
        if erred := self.erred:
            self.outcome, self.refusal = "uncertain", erred.note
        elif self.attempts[-1].seen == "refused" and not self.barred:
            self.outcome, self.refusal = "refused", self.attempts[-1].note

    def _begin(self, body: dict[str, Json], fact: Fact) -> None:
        if "resource" in body:
            self.resource = body["resource"]
        if "tenant" in body:
            self.tenant = body["tenant"]
        if "defaulted" in body:
            self.defaulted = body["defaulted"]
        if "until" in body:
            self._enrol(body, fact)
            self._on_attempt(body, fact)
        else:
            self.members.clear()
            self._on_joined(body, fact)

    def _enrol(self, body: dict[str, Json], fact: Fact) -> None:
        if "waits" in body:
            # A call from another worker may be the retry of one whose death nobody has seen yet.
            others = (member for member, epoch in self.waiting.items() if epoch != fact.epoch)
            replaced = body.get("retries") or next(others, None)
            rest = {member: epoch for member, epoch in self.waiting.items() if member != replaced}
            self.waiting = {**rest, body["by"]: fact.epoch}
        if "send_by" in body or self.send_by:
            self.send_by = {**self.send_by, body["by"]: body.get("send_by", math.inf)}

    def _on_attempt(self, body: dict[str, Json], fact: Fact) -> None:
        stopped = self.outcome or self.dispute or (self.suspicion and self.quarantined)
        if stopped or self.pruned or not (self.wanted or self.doubts):
            raise Impossible(f"an attempt at {self.id}, which is {self.state}")
        if self.deferred:
            self.deferred = False
        if self.attempts:
            self.code, self.reprieved, self.listed = body.get("code", ""), False, None
        number = len(self.attempts) + 1
        if "completes" in body:
            self._close([attempt.number for attempt in self.doubts], "found")
            self.completions += (number,)
        elif self.barred:
            self.round, self.barred = self.round + 1, False
        self.attempts += (Attempt(number, self.round, fact.epoch, fact.at, body["until"]),)

    def _on_extended(self, body: dict[str, Json], fact: Fact) -> None:
        until = max(body["until"], self.attempts[body["attempt"] - 1].until)
        self._revise(body["attempt"], until=until, idle=body["idle"])

    def _on_observed(self, body: dict[str, Json], fact: Fact) -> None:
        earlier, later = self.attempts[: body["attempt"] - 1], self.attempts[body["attempt"] :]
        old = self.attempts[len(earlier)]
        seen = (body["seen"], fact.at, body.get("ended"), body.get("note", ""))
        new = Attempt(*old[:5], *seen, body.get("retry_after", 0.0), old.proof)
        self.attempts = (*earlier, new, *later)
        if "lost" in body:
            self.losses = (*self.losses, self.code) if old.seen is None else ()
        elif self.losses and not later and new.seen != "not_sent":
            self.losses = ()
        if "misfit" in body and self.approval:
            self._take_correction_back(self.approval, new.note)
        self._weigh(body, fact)

    def _tell_callers(self, fact: Fact) -> None:
        """A caller in another worker may have died. One that gets the outcome says so."""
        self._miss(*(member for member, epoch in self.waiting.items() if epoch != fact.epoch))
        self.waiting = {}

    def _miss(self, *members: str) -> None:
        self.missed = [m for m in dict.fromkeys((*self.missed, *members)) if m not in self.retried]

    def _take_correction_back(self, approval: Approval, why: str) -> None:
        reason = f"the correction by {approval.corrected_by} was not sent. {why.removesuffix('.')}"
        self.args = approval.replaced
        self.approval = Approval(reason, approval.fixed, checked_in=approval.checked_in)

    def _on_looked(self, body: dict[str, Json], fact: Fact) -> None:
        note = body.get("note", "")
        self.look = Look(
            body["hook"], body["seen"], body["began"], fact.at, len(self.attempts), note
        )
        self._weigh(body, fact)
        if self.outcome == "uncertain" and not self.erred:
            self.outcome = "refused"

    def _on_reported(self, body: dict[str, Json], fact: Fact) -> None:
        said = (body["round"], body["seen"], body.get("result"), body.get("note", ""))
        report = Report(body["message"], body["producer"], *said, fact.at, len(self.attempts))
        self.reports += (report,)
        self._weigh(body, fact)

    def _weigh(self, body: dict[str, Json], fact: Fact) -> None:
        if "closes" in body:
            self._close(body["closes"], body["proof"])
        if "dispute" in body:
            self.dispute = body["dispute"]
        if "error" in body:
            self.error = body["error"]
        if body["seen"] == "confirmed":
            self._confirm(body, fact)
        elif body.get("proof") == "stored":
            self.outcome, self.refusal = "refused", body.get("note", "")
        else:
            self.partial = self.partial or (body["seen"] == "partial" and not self.outcome)
            self.troubled = self.troubled or fact.at
            self._conclude()

    def _on_listed(self, body: dict[str, Json], fact: Fact) -> None:
        self.listed, self.dispute, self.troubled = body["rows"], body["dispute"], fact.at

    def _on_voiding(self, body: dict[str, Json], fact: Fact) -> None:
        self.barred = True

    def _on_decided(self, body: dict[str, Json], fact: Fact) -> None:
        if not body["happened"] and (self.partial or self.outcome == "confirmed"):
            self.barred = True  # the provider may remember this id, and replay its answer
        self.dispute, self.decided_by, self.partial, self.losses = None, body["by"], False, ()
        seen = "" if "undo_in_doubt" in body else "clear"
        self.suspicion = self.suspicion and self.suspicion._replace(seen=seen, note="")
        if "strays" not in body:
            self._close([a.number for a in self.doubts], "found" if body["happened"] else "denied")
        if body["happened"]:
            if "result" in body:
                self.result, self.unstorable, self.vouched = body["result"], None, "given"
            elif self.outcome != "confirmed":
                self.vouched = "missing"
            self.outcome, self.confirmed_at = "confirmed", fact.at
            return
        self.troubled, self.vouched = fact.at, ""
        if erred := self.erred:
            self._close([erred.number], "denied")
            self.outcome, self.refusal = "refused", erred.note
            self.result = self.unstorable = None
        elif self.outcome == "confirmed":
            self.outcome = self.result = self.unstorable = self.verified = None
            if self.undo:
                self.undo.members.clear()
        if self.pruned and not self.outcome:
            self.outcome, self.refusal = "refused", f"{body['by']} said that it did not happen"
        self._conclude()

    def _on_misfit(self, body: dict[str, Json], fact: Fact) -> None:
        """A worker with the tool's code cannot use what a person said of the result."""
        self.result, self.unstorable = None, body["why"]

    def _on_continued(self, body: dict[str, Json], fact: Fact) -> None:
        self.reprieved, self.troubled = True, fact.at

    def _on_missed(self, body: dict[str, Json], fact: Fact) -> None:
        self._miss(body["by"])

    def _on_heard(self, body: dict[str, Json], fact: Fact) -> None:
        self.missed = [member for member in self.missed if member != body["by"]]

    def _on_amended(self, body: dict[str, Json], fact: Fact) -> None:
        self.contract = Contract.read(body["contract"])

    def _on_joined(self, body: dict[str, Json], fact: Fact) -> None:
        by, self.accepted_by = body["by"], None
        self._enrol(body, fact)
        if "retries" in body:
            self.retried = (*self.retried, body["retries"])
            self.missed = [member for member in self.missed if member != body["retries"]]
        if "secret" in body:
            self.contract = self.contract.hiding(body["secret"])
        self.members[by] = (self.members.get(by) or None) if body.get("parked") else True
        if "approval" in body and not (self.approval or self.outcome):
            self.approval = Approval(body["approval"], tuple(body["fixed"]))
        if body.get("checked") and self.approval:
            self.approval = self.approval._replace(checked_in=by)

    def _on_approved(self, body: dict[str, Json], fact: Fact) -> None:
        if self.approval is None or self.outcome or self.doubts:
            raise Impossible(f"an approval of {self.id}, which is {self.state}")
        until = body.get("until", math.inf)
        self.approval = self.approval._replace(by=body["by"], at=fact.at, until=until)
        if "args" in body:
            self.approval = self.approval._replace(corrected_by=body["by"])
            if self.approval.replaced is None:
                askers = tuple(self.members)
                self.approval = self.approval._replace(replaced=self.args, askers=askers)
            # A provider that has seen this id with other arguments would turn it down.
            self.args, self.barred = body["args"], self.barred or bool(self.attempts)

    def _on_denied(self, body: dict[str, Json], fact: Fact) -> None:
        if self.approval is None or self.outcome or self.doubts:
            raise Impossible(f"a denial of {self.id}, which is {self.state}")
        why = f": {body['reason']}" if body.get("reason") else ""
        self.outcome, self.refusal = "refused", f"{body['by']} denied it{why}"
        self.decided_by = body["by"]

    def _on_verified(self, body: dict[str, Json], fact: Fact) -> None:
        note = body.get("note", "")
        self.look = Look("verify", body["seen"], fact.at, fact.at, len(self.attempts), note)
        self.verified, self.decided_by = body.get("gone"), body.get("by", self.decided_by)
        self.troubled = self.troubled or fact.at

    def _on_reacted(self, body: dict[str, Json], fact: Fact) -> None:
        self.reactions += (f"{body['by']} ({body['note']})" if body.get("note") else body["by"],)

    def _on_deferred(self, body: dict[str, Json], fact: Fact) -> None:
        self.deferred = True

    def _on_suspected(self, body: dict[str, Json], fact: Fact) -> None:
        since = min(body["since"], self.suspicion.since) if self.suspicion else body["since"]
        self.suspicion = Suspicion(body["began"], since, body["until"], body["blind"])

    def _on_surveyed(self, body: dict[str, Json], fact: Fact) -> None:
        if not (self.suspicion and self.quarantined):
            raise Impossible(f"a survey of {self.id}, which is {self.state}")
        seen, note = body["seen"], body.get("note", "")
        self.decided_by = body.get("by", self.decided_by)
        if seen == "confirmed":
            self._confirm(body, fact)
            self.suspicion = Suspicion(*self.suspicion[:4])  # now its undo is in question
            return
        if seen == "refused" and not self.doubts:
            self.outcome, self.refusal = "refused", note
        elif seen == "undone" and self.contract.undo:
            self._open_undo(self.contract.undo, fact)._confirm(body, fact)
            self.refusal = "it happened and was undone, in records that the ledger has lost"
        seen = "clear" if seen in ("refused", "undone") else seen
        asked_at = body.get("began", fact.at)
        self.suspicion = Suspicion(*self.suspicion[:4], seen, note, asked_at, fact.at)

    def _on_noted(self, body: dict[str, Json], fact: Fact) -> None:
        """Changes nothing. It names a workflow or a conversation whose hold rests on it."""

    def _on_prompted(self, body: dict[str, Json], fact: Fact) -> None:
        self.prompted = fact.at

    def _on_accepted(self, body: dict[str, Json], fact: Fact) -> None:
        self.accepted_by = body["by"]

    def _on_lapsed(self, body: dict[str, Json], fact: Fact) -> None:
        self.lapsed = body["at"]

    def _on_withdrawn(self, body: dict[str, Json], fact: Fact) -> None:
        self.members[body["by"]] = False

    def _on_left(self, body: dict[str, Json], fact: Fact) -> None:
        del self.members[body["by"]]

    def _on_undoing(self, body: dict[str, Json], fact: Fact) -> None:
        spared = self.members or self.undo or self.pruned
        if self.state != "confirmed" or spared or not self.contract.undo:
            raise Impossible(f"an undo of {self.id}, which is {self.state} or still shared")
        self._open_undo(self.contract.undo, fact)

    def _open_undo(self, contract: Contract, fact: Fact) -> "Effect":
        self.undo = Effect(self.id + "u", contract, self.key, self.args, "undo", fact.at)
        self.undo.tenant = self.tenant
        return self.undo
