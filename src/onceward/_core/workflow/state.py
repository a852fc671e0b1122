"""What is known of a workflow: the state that the records of its stream add up to."""

import math
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from ..backoff import Backoff
from ..effect.contract import Contract
from ..growing import plus
from ..isolation.profiles import Policy
from ..isolation.read_set import Dependency, Reads
from ..records import on_workflow
from ..records.identity import Request, is_nameless, tag
from ..records.pruned import PRUNED, Pruned
from ..records.types import Fact, Impossible, Json, Record, Row
from .mishap import STALE, TOPIC, Mishap
from .parts import UNFINISHED, Parts
from .waits import START, Wait, Waits

_ALWAYS = ("claimed", "suspended", "awaited", "withdrew", "left", "marked")
_UNTIL_ABORT = ("cleared", "asked", "behind", "discarded", "disputed")
_WHILE_RUNNING = (
    *("step", "staged", "read", "wants", "stale", "depends", "workspace"),
    *("entered", "returned", "discarding", "checked", "unstaged", "continued", "stopping"),
)
_OF_WAITS = ("waits", "woke", "unwaited", "signalled")
_PROGRESS = frozenset(
    ("asked", "step", "waits", "woke", "continued", "committing", "committed", "aborting")
)

# For each phase, the records that may follow it, and the phase to which each leads.
TRANSITIONS: dict[str, dict[str, str]] = {
    "new": {"begun": "open", "signalled": "new"},
    "open": {
        **dict.fromkeys((*_ALWAYS, *_UNTIL_ABORT, *_WHILE_RUNNING, *_OF_WAITS), "open"),
        "committing": "committing",
        "committed": "committed",
        "aborting": "aborting",
    },
    "committing": {
        **dict.fromkeys((*_ALWAYS, *_UNTIL_ABORT, "upheld", "released"), "committing"),
        "pledged": "committing",
        "committed": "committed",
        "aborting": "aborting",
    },
    "aborting": {
        **dict.fromkeys(_ALWAYS, "aborting"),
        "aborted": "aborted",
        "residue": "residue",
    },
    "committed": {},
    "aborted": {"begun": "open", "awaited": "aborted"},
    "residue": {"begun": "open"},
}
STALLED_AFTER = 3
REPLY_LOOKS = Backoff(0.5, 60.0)
FINISHED = ("committed", "aborted", "residue")
# The fields that a remainder holds as they are.
REMAINING = (
    *("app", "id", "name", "args", "phase", "begun", "changed", "result", "unstorable", "cause"),
    *("residue", "exposed", "parent", "parent_run", "tenant", "defaulted", "undecided", "version"),
)


class Ask(NamedTuple):
    """A workflow's request for an effect. A re-run finds it again by its slot."""

    effect_id: str
    keyless: bool
    undoable: bool = False
    part: str = ""
    after: int | None = None  # how many earlier requests it can rest on, unless on all of them
    in_branch: bool = False  # a task or thread made it, so its place among the others can vary


class Staged(NamedTuple):
    name: str  # of the effect's stream
    request: Request
    part: str = ""

    def record(self, slot: str) -> Record:
        contract, key, args, defaulted, resource, approval, fixed, *_ = self.request
        body: on_workflow.Staged = {
            "slot": slot,
            "name": self.name,
            "contract": contract.stored,
            "key": key,
            "args": args,
            "defaulted": sorted(defaulted),
        }
        if resource:
            body["resource"] = resource
        if approval:
            body["approval"] = approval
        if self.part:
            body["part"] = self.part
        if self.request.tenant:
            body["tenant"] = self.request.tenant
        return on_workflow.STAGED("", body | {"fixed": sorted(fixed)} if approval else body)

    @staticmethod
    def read(body: dict[str, Json]) -> "Staged":
        contract = Contract.read(body["contract"])
        terms = (body.get("resource"), body.get("approval"), body.get("fixed", ()))
        request = Request(contract, body["key"], body["args"], body["defaulted"], *terms)
        return Staged(
            body["name"], request._replace(tenant=body.get("tenant")), body.get("part", "")
        )


class Opened(NamedTuple):
    """A workspace."""

    folder: str
    site: str  # the host that has its files
    id: str
    approval: bool
    start: str | None  # the snapshot that it began as
    part: str  # that first opened it


class WorkflowHold(NamedTuple):
    """A hold that is the workflow's own, rather than that of an unknown effect."""

    kind: Literal[
        "unasked", "unfinished", "refused", "expired", "residue", "uncertain", "result_lost"
    ]
    effect_id: str
    slot: str
    detail: str


class Workflow:
    """A workflow function's runs, or the turns of a `begin` block, whose `name` is None."""

    phase = "new"
    app = id = ""
    name: str | None = None
    keyed = True  # or else its id is random, and the same call again is another workflow
    args: Json = None
    defaulted: Collection[str] | None = None  # what its call left to a default, if on record
    tenant: str | None = None
    namesake: str | None = None  # the same work from before it had a tenant, for all we know
    secret: tuple[str, ...] = ()  # the places in its arguments that are never shown
    begun = changed = 0.0
    deadline: float | None = None
    owner: int | None = None
    run: str | None = None  # names the claim, so that a run can tell whether it is still its own
    waits_for: str | None = None
    own_hold: WorkflowHold | None = None
    _first_held: tuple[str, str, float] | None = None  # its kind and effect, and the time
    fault: str | None = None  # why a stream that it needs cannot be trusted
    resume_at: float | None = None
    cut_short: tuple[str, ...] = ()  # why the last few runs in a row ended for no lasting reason
    mishap: Mishap | None = None  # it stays while the function is tried again
    code = ""  # the version of the code that has the claim, unless this is its first run
    lost: tuple[
        tuple[int | None, str], ...
    ] = ()  # the lease and code of each run in a row that died
    let_go: frozenset[str] = frozenset()  # slots that a person has freed re-runs from matching
    renamed: Mapping[str, str] = {}  # tools that may take those of an earlier tool for their own
    seen: frozenset[str] = frozenset()  # slots whose outcome a block's earlier turns were given
    spent: frozenset[str] = frozenset()  # those of them that are not to be replayed
    excused: frozenset[str] = frozenset()  # slots that do not stand in the way of the commit
    result: Json = None
    unstorable: str | None = None
    cause: Json = None
    residue: Json = ()
    exposed: Json = ()
    number = 0  # counts its runs: a retry is the next
    undecided = False  # it was aborted by a mishap, which it can be while it has no effects
    follows = 0  # how many runs in a row before this one ended in that way
    born = 0.0  # when the first of them began
    policy = Policy()
    parent: str | None = None  # the workflow that runs it as a part, and ends it
    parent_run = 0
    parts = Parts()
    asks: Mapping[str, Ask] = {}
    staged: Mapping[str, Staged] = {}
    replaced: tuple[str, ...] = ()  # refused effects whose slot was asked for anew
    steps: Mapping[str, Json] = {}
    step_parts: Mapping[str, str] = {}  # of the steps that are in one
    step_names: Mapping[str, str] = {}
    workspaces: Mapping[str, Opened] = {}  # by folder
    refusals: Mapping[str, str] = {}  # the steps that were reads which their provider refused
    failures: Mapping[str, Json] = {}  # the steps that raised, or whose value could not be kept
    reads = Reads()
    read_in: Mapping[str, tuple[Json, ...]] = {}  # the reads of resources in each step
    resources: tuple[str, ...] = ()  # that it holds, or has queued for
    stale: Mapping[str, str] = {}  # the tries at a write that were turned down, and why
    depends: tuple[Dependency, ...] = ()
    checked = False  # a check has seen staged effects whose approval is yet to come
    upheld = False  # all that it depends on has survived
    pledged: tuple[str, ...] = ()  # the workflows that have gone ahead, relying on its commit
    behind: tuple[tuple[str, int], ...] = ()  # the runs of others whose end this one waits for
    waiting: Json = None  # why it is suspended behind others, as the kind, reason and action
    waiters: tuple[str, ...] = ()  # the full names of workflows that are suspended until it ends
    pruned: Pruned | None = None  # only its outcome and the ids of its effects are left
    waived: frozenset[str] = frozenset()  # slots whose expiry or residue a person has accepted
    version = 1  # that its function declared when it began
    waits = Waits()
    dormant: tuple[str, ...] = ()  # the waits that it is suspended in
    queued = False  # the effect that it waits for only waits for its turn

    def copy(self) -> "Workflow":
        twin = object.__new__(Workflow)
        twin.__dict__ = self.__dict__.copy()
        return twin

    @property
    def finished(self) -> bool:
        return self.phase in FINISHED

    @property
    def key(self) -> str | None:
        """The business key in the id of a workflow function."""
        has_one = self.name and self.keyed and not is_nameless(self.id)
        return self.id.partition(":")[2] or None if has_one else None

    @property
    def failed(self) -> bool:
        """Whether it has ended with nothing decided, so that only a retry gives it an outcome."""
        return self.undecided and self.phase == "aborted"

    @property
    def stall(self) -> str | None:
        """Why its runs keep ending early, once that is more than bad luck."""
        stalled = len(self.cut_short) >= STALLED_AFTER and self.phase == "open"
        return self.cut_short[-1] if stalled else None

    @property
    def blocked(self) -> bool:
        return bool((self.waits_for and not self.queued) or self._held)

    @property
    def wakes_at(self) -> float:
        """When it has something to do again, if it is dormant. Otherwise 0."""
        return min(map(self.waits.ready_at, self.dormant), default=0.0)

    @property
    def awaited_replies(self) -> list[str]:
        """The ids of the asks that it is dormant for."""
        return [id for slot in self.dormant if (id := self.waits.all[slot].reply)]

    @property
    def shown_phase(self) -> str:
        if self.phase == "new":
            return "unstarted"
        return "waiting" if self.phase == "open" and (self.dormant or self.queued) else self.phase

    @property
    def done(self) -> int:
        """How much its runs have done. A re-run counts likewise, to tell when it has caught up."""
        return len(self.asks) + len(self.steps) + len(self.waits.all) + self.waits.ended

    def done_in(self, part: str) -> int:
        inner = {*self.parts.within(part)}
        asks = sum(ask.part in inner for ask in self.asks.values())
        steps = sum(where in inner for slot, where in self.step_parts.items() if slot in self.steps)
        return asks + steps + sum(1 + w.ended for w in self.waits.all.values() if w.part in inner)

    @property
    def versions(self) -> list[tuple[str | None, int]]:
        """Its function and the nested ones that a re-run would run, each with its version."""
        parts = self.parts
        nested = (p for name, p in parts.all.items() if p.name and not parts.dropped(name))
        return [(self.name, self.version), *((part.name, part.version) for part in nested)]

    @property
    def asleep(self) -> bool:
        """Whether it is suspended until something wakes it, which only the index takes note of."""
        return self.owner is None and bool(self.waits_for or self.waiting or self._needs_new_code)

    @property
    def _needs_new_code(self) -> bool:
        """Other code may also ask for what this did not, or read a result that this could not."""
        mendable = self.own_hold and self.own_hold.kind in ("unasked", "unfinished", "result_lost")
        return bool(self.mishap or mendable)

    @property
    def _held(self) -> bool:
        return bool(self.own_hold or self.fault or self.stall or self.waiting or self.mishap)

    @property
    def party(self) -> str:
        """Its name to a resource."""
        return f"{self.number}:{self.id}"

    def held_since(self, hold: WorkflowHold, otherwise: float) -> float:
        """A re-run that ends in the same hold does not make that a new one."""
        first = self._first_held
        return first[2] if first and first[:2] == (hold.kind, hold.effect_id) else otherwise

    def woken(self, before: "Workflow") -> list[str]:
        return [waiter for waiter in before.waiters if waiter not in self.waiters]

    def kept(self) -> dict[str, Ask]:
        """Its requests, but for those of parts that were discarded."""
        return {s: ask for s, ask in self.asks.items() if not self.parts.dropped(ask.part)}

    def depending_on(self, found: list[Dependency]) -> list[Record]:
        new = (d for d in dict.fromkeys(found) if d not in self.depends and d.on != self.id)
        return [on_workflow.DEPENDS("", dependency._asdict()) for dependency in new]

    @property
    def effect_ids(self) -> list[str]:
        """Each effect once, in the order in which it was first asked for."""
        asked = (ask.effect_id for ask in self.asks.values())
        return list(dict.fromkeys((*self.replaced, *asked)))

    def apply(self, fact: Fact) -> None:
        kind, effect_id, body = fact.record
        phase = TRANSITIONS[self.phase].get(kind)
        if phase is None:
            if kind == PRUNED:
                return self._restore(body, fact)
            raise Impossible(f"a record of the kind {kind!r} in a workflow that is {self.phase}")
        match kind:
            case "asked":
                ask = Ask(
                    effect_id,
                    body["keyless"],
                    body.get("undoable", False),
                    body.get("part", ""),
                    body.get("after"),
                    body.get("in_branch", False),
                )
                self.asks = plus(self.asks, body["slot"], ask)
            case "step":
                self.steps = plus(self.steps, body["slot"], body["value"])
                if "part" in body:
                    self.step_parts = plus(self.step_parts, body["slot"], body["part"])
                if "name" in body:
                    self.step_names = plus(self.step_names, body["slot"], body["name"])
                if "refusal" in body:
                    self.refusals = {**self.refusals, body["slot"]: body["refusal"]}
                if "failure" in body:
                    self.failures = plus(self.failures, body["slot"], body["failure"])
                elif body["slot"] in self.failures:  # it was run again, and its value could be kept
                    self.failures = {
                        s: how for s, how in self.failures.items() if s != body["slot"]
                    }
            case "unstaged":
                self.staged = rest = dict(self.staged)
                del rest[body["slot"]]
            case "staged":
                self.staged = plus(self.staged, body["slot"], Staged.read(body))
            case "begun":
                self._begin(body, fact)
            case "claimed":
                if body["run"] != self.run:
                    self.lost += ((self.owner, self.code),) if self.run and self.name else ()
                    self.code = body.get("code", "")
                self._resume(body["run"], fact)
                self.deadline = body.get("deadline", self.deadline)
                if "policy" in body:
                    self.policy = Policy.read(body["policy"])
            case "suspended":
                self.owner, self.run, self.waits_for = None, None, effect_id or None
                self.own_hold = WorkflowHold(*body["snag"]) if "snag" in body else None
                self.resume_at, self.fault = body.get("resume_at"), body.get("fault")
                self.waiting, self.queued = body.get("waiting"), body.get("queued", False)
                self.dormant = tuple(body.get("waits", ()))
                if self.dormant:
                    self.waits = self.waits.sleeping_in(self.dormant)
                self.seen |= frozenset(body.get("seen", ()))
                self.spent = self.seen if body.get("turn_over") else self.spent
                again = (*self.cut_short, body["cut_short"]) if "cut_short" in body else ()
                self.cut_short = again[-STALLED_AFTER:]
                self._suspend_for(body, fact)
            case "continued":
                self.let_go |= frozenset(body["slots"])
                self.renamed = {**self.renamed, **body.get("renamed", {})}
                self._forget(body["slots"])
                self.cut_short, self.resume_at = (), fact.at
                self._resume(None, fact)
            case "stopping":
                self.lost, self.code = (), ""
            case "disputed":
                if self.run:  # whoever runs it next reads its effects anew
                    self._resume(None, fact)
            case "cleared":
                self._clear(body, fact)
            case "committing" | "committed" if self.phase == "open":
                self.result, self.unstorable = body.get("result"), body.get("unstorable")
                self.excused |= frozenset(body.get("excused", ()))
            case "aborting":
                self.cause, self.waits_for, self.own_hold = body["cause"], None, None
                self.undecided = body.get("undecided", False)
                for signal in body.get("signals", ()):
                    self.waits = self.waits.with_signal(signal, fact.at)
                if "by" in body:  # an abort from outside does not wait for a run that may be stuck
                    self._resume(None, fact)
            case "aborted" | "residue":
                self.residue, self.exposed = body.get("residue", ()), body.get("exposed", ())
                self._hand_back(self.parts.all)
            case "awaited":
                self.waiters = tuple(dict.fromkeys((*self.waiters, body["by"])))
                return
            case "marked":
                self.secret += tuple(body["secret"])
                return
            case "signalled":
                self.app, self.id = body.get("app", self.app), body.get("id", self.id)
                waits = self.waits.after(fact, self.done)
                self.waits = waits.handed_on() if self.parent else waits
                return
            case "waits" | "woke" | "unwaited":
                self.waits = self.waits.after(fact, self.done)
            case "entered" | "returned" | "discarding" | "discarded":
                self._apply_to_parts(kind, body)
            case _:
                self._apply_to_premises(kind, body)
        self.phase, self.changed = phase, fact.at
        if (self.lost or self.mishap) and kind in _PROGRESS and "failure" not in body:
            self.lost, self.mishap = (), None
        if self.waiters and self.finished:
            self.waiters = ()

    def _suspend_for(self, body: dict[str, Json], fact: Fact) -> None:
        hold = self.own_hold
        self._first_held = hold and (hold.kind, hold.effect_id, self.held_since(hold, fact.at))
        before, stored = self.mishap, body.get("mishap")
        since = before.since if before and stored and before.kind == stored["kind"] else fact.at
        self.mishap = stored and Mishap.read(stored, since)
        if not (self.mishap and self.mishap.kind == "crashed"):
            self.lost = ()
        self._forget(body.get("forget", ()))
        self.let_go |= frozenset(body.get("let_go", ()))

    def _forget(self, slots: Collection[str]) -> None:
        """Has these steps run again."""
        if slots:
            self.steps = {s: value for s, value in self.steps.items() if s not in slots}
            self.failures = {s: how for s, how in self.failures.items() if s not in slots}
            self.read_in = {s: reads for s, reads in self.read_in.items() if s not in slots}

    def _apply_to_parts(self, kind: str, body: dict[str, Json]) -> None:
        self.parts = parts = self.parts.after(kind, body)
        self.excused |= frozenset(body.get("excused", ()))
        if kind == "discarded":
            self._hand_back(parts.within(body["part"]))
        if kind == "discarding":
            self.excused |= self.asks.keys() - self.kept().keys()
            self.staged = {s: i for s, i in self.staged.items() if not parts.dropped(i.part)}
            self.depends = tuple(d for d in self.depends if not parts.dropped(d.part))

    def _hand_back(self, parts: Collection[str]) -> None:
        if self.waits.untaken:
            self.waits = self.waits.handed_back({self.parts.all[part].id for part in parts})

    def _apply_to_premises(self, kind: str, body: dict[str, Json]) -> None:
        match kind:
            case "read":
                self.reads = self.reads.after(body, self.parts)
                earlier = self.read_in.get(body["slot"], ())
                self.read_in = {**self.read_in, body["slot"]: (*earlier, body)}
            case "wants":
                self.resources = tuple(dict.fromkeys((*self.resources, body["resource"])))
            case "stale":
                self.stale = {**self.stale, body["slot"]: body["message"]}
                self.reads = self.reads.spoiled(body["resource"], body["part"])
                self.depends = tuple(d for d in self.depends if not d.is_unused_read(**body))
            case "depends":
                self.depends += (Dependency.read(body),)
            case "behind":
                self.behind = tuple(dict.fromkeys((*self.behind, (body["on"], body["number"]))))
            case "workspace":
                self.workspaces = {**self.workspaces, body["folder"]: Opened(**body)}
            case "checked":
                self.checked = True
            case "pledged":
                self.pledged += (body["to"],)
            case "upheld":
                self.upheld, self.behind = True, ()
            case "withdrew" | "left" | "released" | "committed":
                pass  # the record only ties a write to the claim, or ends the phase
            case _:
                raise Impossible(f"a record of the kind {kind!r}, for which nothing is defined")

    def _begin(self, body: dict[str, Json], fact: Fact) -> None:
        number, born = self.number + 1, self.born or fact.at
        follows = self.follows + 1 if self.undecided else 0
        waits = self.waits
        self.__dict__ = {}
        self.number, self.born, self.follows = number, born, follows
        self.parent, self.version = body.get("parent"), body.get("version", 1)
        if waits.sent or waits.payloads:
            self.waits = waits.anew().handed_on() if self.parent else waits.anew()
        self.parent_run, self.keyed = body.get("parent_run", 0), body.get("keyed", True)
        if "policy" in body:
            self.policy = Policy.read(body["policy"])
        self.app, self.id, self.name = body["app"], body["id"], body["name"]
        self.args, self.deadline, self.begun = body.get("args"), body.get("deadline"), fact.at
        self.secret, self.defaulted = tuple(body.get("secret", ())), body.get("defaulted")
        self.tenant, self.namesake = body.get("tenant"), body.get("namesake")
        self._resume(body["run"], fact)
        if "not_before" in body:
            self.waits = self.waits._replace(all={START: Wait(None, body["not_before"], fact.at)})
            self.dormant, self.resume_at = (START,), None

    def _restore(self, body: dict[str, Json], fact: Fact) -> None:
        """In any phase, since a worker may have last read the stream before it finished."""
        self.__dict__ = {n: body[n] for n in REMAINING if n in body}
        self.born, self.pruned = body.get("born", self.begun), Pruned.of(fact)
        self.number, self.secret = body.get("number", 1), tuple(body.get("secret", ()))
        self.policy = Policy(tuple(body.get("require", ())))
        self.asks = {id: Ask(id, False) for id in body["effects"]}
        self.replaced = tuple(body.get("dropped", ()))
        self.excused = frozenset(body.get("excused", ()))
        self.waits = Waits(payloads=dict.fromkeys(body.get("signals", ()), ""))

    def _resume(self, run: str | None, fact: Fact) -> None:
        if self.behind and run != self.run:
            self.behind = ()
        self.run, self.owner, self.resume_at = run, fact.epoch if run else None, fact.at
        self.waits_for = self.own_hold = self.fault = self.waiting = None
        if self.dormant or self.queued:
            if self.dormant == (START,):
                self.waits = self.waits.anew()
            self.dormant, self.queued = (), False

    def _clear(self, body: dict[str, Json], fact: Fact) -> None:
        """A person has dealt with its own hold."""
        if body["then"] == "excuse":
            self.excused |= {body["slot"]}
        elif body["then"] == "waive":
            self.waived |= {body["slot"]}
        elif body["then"] == "discard":
            self._apply_to_parts("discarding", {"part": body["slot"], "cause": UNFINISHED})
        elif body["then"] == "ask_again" and (ask := self.asks.get(body["slot"])):
            self.asks = {slot: other for slot, other in self.asks.items() if slot != body["slot"]}
            self.replaced += (ask.effect_id,)
        self.own_hold, self._first_held, self.resume_at = None, None, fact.at

    def row(self, now: float = 0.0) -> Row:
        label = f"{self.name or ''}@{tag(self.tenant)}" if self.tenant else self.name or ""
        if self.finished or self.parent or self.phase == "new":
            return Row(self.app, label, "", self.shown_phase)
        # Only running the function needs its code: any worker can commit or undo.
        code = f"workflow:{self.name}" if self.name and self.phase == "open" else ""
        held_at = self.mishap and self.mishap.since
        is_mended = self.mishap and self.mishap.kind == STALE  # a re-run would disturb that
        topic = TOPIC if code and self._needs_new_code and not is_mended else None
        if self.owner is not None:
            return Row(self.app, label, code, self.phase, self.owner, None, held_at, topic=topic)
        times = (self.resume_at, self.deadline if self.phase == "open" else None)
        due = min((time for time in times if time is not None), default=None)
        if self.dormant and self.wakes_at < math.inf:
            due = self.wakes_at
        if self.awaited_replies:  # an ask wakes only the workflow that was first to make it
            look = max(now, self.changed) + REPLY_LOOKS.lasting(now - self.changed)
            due = min(self.wakes_at, look)
        since = self.held_since(self.own_hold, self.changed) if self.own_hold else self.changed
        held_at = held_at or (since if self._held else None)
        state = self.shown_phase
        return Row(self.app, label, code, state, None, due, held_at, self.blocked, None, topic)
