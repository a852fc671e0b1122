"""The format of a contract. Its JSON Schema is made from these models."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from .._core.effect.contract import LONGEST, Contract
from .._core.effect.limits import MOST, PER_WORKER, Limits, Rate
from .._core.errors import Invalid
from .._core.safety.secrets import path
from . import expressions

CONTRACT = "onceward/contract"  # in a tool's _meta
KEY = "onceward/key"  # in a call's _meta

TIMEOUT, WAIT = 50.0, 5.0  # together below the minute after which most clients give up

_ARGUMENT = re.compile(r"(?<![\w.'\"`])args\.([A-Za-z_]\w*)")  # in an expression

Expression = Annotated[
    str, Field(min_length=1, max_length=expressions.LONGEST), AfterValidator(expressions.checked)
]
Seconds = Annotated[float, Field(ge=0, le=LONGEST)]
Span = Annotated[float, Field(gt=0, le=LONGEST)]
Count = Annotated[int, Field(ge=1, le=MOST)]
Name = Annotated[str, Field(min_length=1, max_length=128)]
Property = Literal[
    "dedupes_for", "idempotent", "settles_in", "lookup", "void", "undo", "quote", "expires_in"
]


class Part(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )

    note: str | None = None
    """A comment."""


class Call(Part):
    """A call of one of the same server's tools."""

    tool: Name
    arguments: dict[str, Expression] = {}


class Finder(Call):
    """Asks what became of an effect. If no rule is true, the answer proves nothing."""

    found: Expression
    absent: Expression | None = None
    pending: Expression | None = None
    partial: Expression | None = None
    refused: Expression | None = None
    """The provider has recorded a refusal for this id."""
    result: Expression | None = None
    """The tool result that the first call would have given."""


class Lookup(Finder):
    retained_for: Span | None = None


class Verify(Call):
    gone: Expression
    stands: Expression


class Condition(Part):
    """With a `tool`, `holds` sees that tool's reply."""

    tool: Name | None = None
    arguments: dict[str, Expression] = {}
    holds: Expression
    otherwise: Annotated[str, Field(min_length=1, max_length=300)]
    """What it means if it does not hold."""


class Replies(Part):
    """How to read a reply. The first rule that is true counts, in this order."""

    unknown: Expression | None = None
    partial: Expression | None = None
    pending: Expression | None = None
    not_sent: Expression | None = None
    refused_for_good: Expression | None = None
    """The provider's recorded outcome for this id, which speaks for earlier attempts too."""
    refused: Expression | None = None
    """Nothing happened."""
    error: Expression | None = None
    """An error that is not marked as one."""


class Quota(Part):
    """At most so many calls in any such period, across gateways."""

    calls: Count
    seconds: Span


class Sending(Part):
    """What holds for sending one kind of effect. Durations are seconds."""

    timeout: Span | None = None
    wait: Seconds | None = None
    dedupes_for: Span | None = None
    idempotent: bool = False
    settles_in: Seconds | None = None
    pause_after: Annotated[int, Field(ge=1)] | None = Contract.pause_after
    """So many unknown outcomes in a row pause the tool. With null, it is never paused."""
    concurrency: Count | None = None
    """The most calls at once, across gateways. Without it, each gateway makes up to 64."""
    rate: Quota | None = None
    id_argument: Name | None = None
    """An argument that is given the effect id."""
    replies: Replies = Replies()
    lookup: Lookup | None = None
    void: Finder | None = None

    def _terms(self, timeout: float, reads: bool = False) -> dict[str, Any]:
        rate = Rate(self.rate.calls, float(self.rate.seconds)) if self.rate else None
        return {
            "limits": Limits(
                math.inf if self.concurrency or reads else PER_WORKER, self.concurrency, rate
            ),
            "timeout": float(self.timeout or timeout),
            "wait": WAIT if self.wait is None else float(self.wait),
            "dedupes_for": self.dedupes_for,
            "idempotent": self.idempotent,
            "settles_in": self.settles_in,
            "pause_after": self.pause_after,
            "lookup": self.lookup is not None,
            "retained_for": self.lookup.retained_for if self.lookup else None,
            "void": self.void is not None,
        }


class Sequel(Sending, Call):
    """An undo, a confirm or a cancel: an effect of its own."""

    skip_if: Expression | None = None
    """There is nothing to do."""
    only_if: list[Condition] = []


class Undo(Sequel):
    verify: Verify | None = None


class ToolContract(Sending):
    """What one tool guarantees."""

    pin: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{32}$")] | None = None
    """The digest of the tool's schemas, as `onceward audit` gives it."""
    read_only: bool = False
    hidden: bool = False
    """Only contracts call it. Clients are not shown it, and cannot call it."""
    key: list[Name] = []
    """The arguments that make the business key."""
    secret: list[Name] = []
    """The arguments that are never shown or logged."""
    replay_window: Seconds | None = None
    """In place of the gateway's own. With 0, a repeat after a success is a new write."""
    parallel: bool = False
    """It may run beside the server's other parallel writes."""
    resource: Expression | None = None
    commutes: Name | None = None
    visible: bool = False
    approval: bool | Expression = False
    """An expression asks for approval unless it is false."""
    staged: bool = False
    """In a workflow it goes out only at the commit."""
    expires_in: Span | None = None
    before: Call | None = None
    """A read just before the write, for its undo."""
    after: Call | None = None
    """A read just after the write, for its undo."""
    quote: Call | None = None
    undo: Undo | None = None
    confirm: Sequel | None = None
    cancel: Undo | None = None
    probed: dict[Property, Literal["established", "refuted"]] = {}
    """What a test has shown, or the kit enforces. A refuted property is not relied on."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        reservation = (self.expires_in, self.confirm, self.cancel)
        if any(reservation) and (self.undo or not all(reservation)):
            raise ValueError("a reservation has expires_in, confirm and cancel, and no undo")
        if self.read_only and (self.key or self.staged):
            raise ValueError("a read_only tool changes nothing, so it has no key and is not staged")
        if self.read_only and (self.concurrency or self.rate):
            raise ValueError("a read_only tool is passed straight on, so it takes no limit")
        if self.id_argument in self.key:
            raise ValueError("id_argument is overwritten, so it cannot be a part of the key")
        shown = {*self.key, *(expressions.fields(self.resource) if self.resource else ())}
        if both := shown.intersection(self.secret):
            raise ValueError(f"{both.pop()} is secret, and keys and resources are shown")
        try:
            self.contract("it")
        except Invalid as error:
            raise ValueError(str(error).partition(": ")[2].removesuffix(".")) from None
        return self

    def trusted(self) -> Self:
        """Without what a probe has refuted."""
        refuted: list[str] = [p for p, verdict in self.probed.items() if verdict == "refuted"]
        if "expires_in" in refuted:
            refuted += ["confirm", "cancel"]
        defaults = type(self).model_fields
        return self.model_copy(update={name: defaults[name].default for name in refuted})

    def hook_tools(self) -> set[str]:
        """Every other tool that it calls."""
        return {tool for _, tool, _ in _parts(self, "", "") if tool}

    def arguments_named(self, name: str) -> Iterator[tuple[str, str, str]]:
        """Each setting that names an argument, with the tool that must take it, and the name."""
        yield from (("key", name, argument) for argument in self.key)
        yield from (("secret", name, argument) for argument in self.secret)
        for where, tool, part in _parts(self, "", name):
            arguments = getattr(part, "arguments", {})
            yield from ((f"{where}arguments", tool, argument) for argument in arguments)
            for text in arguments.values():
                yield from ((f"{where}arguments", name, used) for used in _ARGUMENT.findall(text))
            if argument := getattr(part, "id_argument", None):
                yield f"{where}id_argument", tool, argument

    def contract(self, name: str, timeout: float = TIMEOUT) -> Contract:
        """As the runtime takes it. What follows an @ in `name` stays at the end of other names."""
        own, (tool, at, place) = self.trusted(), name.partition("@")

        def follower(role: str, sequel: Sequel | None) -> Contract | None:
            if sequel is None:
                return None
            verify = isinstance(sequel, Undo) and sequel.verify is not None
            named = f"{tool}:{role}{at}{place}"
            return Contract(named, **sequel._terms(timeout), verify=verify).checked()

        return Contract(
            name,
            **own._terms(timeout, own.read_only),
            read_only=own.read_only,
            undo=follower("undo", own.undo) or follower("cancel", own.cancel),
            quote=own.quote is not None,
            expires_in=own.expires_in,
            confirm=follower("confirm", own.confirm),
            resource=own.resource,
            commutes=own.commutes,
            visible=own.visible,
            approval="always" if own.approval is True else "by rule" if own.approval else None,
            established=tuple(p for p, verdict in own.probed.items() if verdict == "established"),
            secret=tuple(map(path, own.secret)),
        ).checked()


def _parts(value: object, where: str, tool: str) -> Iterator[tuple[str, str, Part]]:
    """Each part at any depth, after its place and the tool that it, or a part around it, calls."""
    for part in value if isinstance(value, list) else [value]:
        if isinstance(part, Part):
            called = getattr(part, "tool", None) or tool
            yield where, called, part
            for setting, inner in vars(part).items():
                yield from _parts(inner, f"{where}{setting}.", called)


class ContractFile(Part):
    """The contracts of one server's tools."""

    schema_: str | None = Field(None, alias="$schema")
    format: Literal[1]
    tools: dict[Name, ToolContract]
