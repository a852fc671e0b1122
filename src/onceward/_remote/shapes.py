"""What an agent may send. Anything else is refused, with the place of the fault."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .._core.errors import Invalid
from .._core.records.identity import MOST_FORMER_KEYS, shorten
from .._core.workflow.failures import Nature

MOST_DECLARED = 1000

Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Number = Annotated[int, Field(ge=0, le=2**53 - 1)]
Pause = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(max_length=1024)]


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


M = TypeVar("M", bound=Shape)


def read(shape: type[M], fields: Any, what: str = "request") -> M:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = shorten(".".join(map(str, first["loc"])), 60) or "form"
        raise Invalid(f"The {what}'s {place} is wrong: {first['msg']}.") from None


class Opening(Shape):
    session: Hex
    app: str
    lease: Annotated[float, Field(ge=1, le=300)] = 10
    version: Annotated[str, Field(max_length=64, pattern=r"^[ -~]*$")] = ""
    declarations: Annotated[list[dict[str, Any]], Field(max_length=MOST_DECLARED)] = []
    doubles: bool = False
    notes: bool = False


class Listening(Shape):
    session: Hex
    heard: Number = 0


class Telling(Listening):
    first: Annotated[int, Field(ge=1, le=2**53 - 1)] = 1
    messages: list[dict[str, Any]] = []


# Declarations.


class Declaration(Shape):
    kind: str
    name: str


class StepDeclaration(Declaration):
    secret: list[str] = []


class Keyed(StepDeclaration):
    key: bool = False
    tenant: Literal["own", "shared"] | None = None


class Sequel(Shape):
    options: dict[str, Any] = {}
    hooks: list[Literal["lookup", "void", "complete", "verify"]] = []


class ModelTerms(Shape):
    repeatable: bool | None = None


class ToolDeclaration(Keyed):
    fixed: list[str] | None = None
    returns: bool = True
    options: dict[str, Any] = {}
    hooks: list[Literal["lookup", "void", "complete", "quote"]] = []
    undo: Sequel | None = None
    cancel: Sequel | None = None
    confirm: Sequel | None = None
    model: ModelTerms | None = None


class WorkflowDeclaration(Keyed):
    version: int = 1
    schedule: str | None = None
    timezone: str = "UTC"
    require: list[str] = []
    on_unsafe: Literal["raise", "hold"] = "raise"
    checks: list[Text] = []


class InboxDeclaration(Declaration):
    concurrency: int = 8
    tries: int = 10
    timeout: float = 30


# Requests.


class Request(Shape):
    op: str
    id: Number
    within: Annotated[Number | None, Field(alias="in")] = None
    after: Number | None = None
    tenant: Any = None
    token: Hex | None = None


class Declaring(Request):
    declaration: dict[str, Any]


class Call(Request):
    name: str
    args: dict[str, Any] = {}
    key: list[Any] | None = None
    owner: Any = None
    resource: Any = None
    approval: bool | None = None
    defaulted: list[str] = []
    former_keys: Annotated[dict[str, bool], Field(max_length=4 * MOST_FORMER_KEYS)] = {}


class Running(Call):
    retry: bool = False


class Timed(Request):
    seconds: float | None = None
    time: Annotated[float, Field(ge=0, le=1e11)] | None = None


class Starting(Call, Timed):
    pass


class Receiving(Timed):
    name: str


class Naming(Request):
    workflow_id: str


class Awaiting(Naming):
    seconds: float | None = None


class Beginning(Naming):
    deadline: float | None = None
    require: list[str] = []
    on_unsafe: Literal["raise", "hold"] = "raise"


class Signalling(Naming):
    name: str
    payload: Any = None
    key: str | int | None = None


class Posting(Request):
    destination: str
    payload: Any = None
    key: str | int | None = None


class Sending(Posting):
    ordered: bool = False


class Asking(Posting):
    seconds: float | None = None


class Said(Shape):
    role: Literal["user", "model", "result"]
    text: str = ""
    calls: list[Annotated[list[Text], Field(min_length=2, max_length=2)]] = []


class Position(Shape):
    conversation: Annotated[str, Field(min_length=1)]
    history: list[Said] = []
    call_id: Text = ""
    wording: Text = ""
    request: Text = ""
    response: Number = 0


class Placed(Request):
    place: Position


class ModelCall(Call, Placed):
    pass


class Repeating(Placed):
    effect_id: Any = None


# What ends an order, and the rest.


class Report(Shape):
    id: Number | None = None
    types: list[str] = []
    message: str = ""
    stack: str = ""
    verdict: Literal["refused", "not_sent"] | None = None
    stored: bool = False
    code: str | None = None
    status: int | None = None
    retry_after: Pause | None = None
    own: bool = False
    cause: "Report | None" = None
    errors: "list[Report]" = []
    nature: Nature | None = None
    data: Any = None


class Ended(Shape):
    op: str
    value: Any = None
    unstorable: str | None = None
    special: Literal["absent", "pending", "partial"] | None = None
    error: Report | None = None
    suspend: bool = False
    unseen: list[Number] = []


class Done(Ended):
    order: Number


class Late(Ended):
    attempt: Annotated[str, Field(pattern=r"^[0-9a-f]{32}-\d{1,9}u?#\d{1,9}$")]


class Heard(Shape):
    op: str
    receipt: Annotated[str, Field(pattern=r"^[0-9a-f]{32}-\d{1,9} \S{1,64}$")]


class Misfit(Shape):
    op: str
    effect_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}-\d{1,9}$")]
    value: Any = None
    why: Text


class Cancelling(Shape):
    op: str
    id: Number


class Probed(Shape):
    op: str
    probe: Number
    idle: bool
