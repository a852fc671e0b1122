"""What an author declares, and what each call does to the barrier's rows."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

from .._app.declare.signature import Fit, Signature, is_async
from .._app.execute.calling import Script
from .._app.values.codec import Codec, annotation_of
from .._core.errors import Invalid, Refused
from .._core.records.identity import canonical, digest, shorten
from .._core.records.types import Json
from . import _answers as answers
from ._answers import Answer
from ._sessions import Session, is_passing
from ._table import Place, Row

log = logging.getLogger("onceward")

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

LARGEST = 4 << 20  # of a call's arguments, and of what is kept for its undo

_NAME = re.compile(r"[A-Za-z0-9_.\-]{1,120}")
_ANYTHING = Codec("The result", Any, LARGEST, replayed=False)
_ARGUMENTS = Codec("The arguments", Any, LARGEST, replayed=False)
_FATES = {"undo": "undone", "confirm": "confirmed", "cancel": "cancelled"}


class Declined(Exception):
    """A refusal whose reply its protocol has already made."""

    def __init__(self, reply: Json) -> None:
        self.reply = reply


class Call(NamedTuple):
    place: Place
    arguments: dict[str, Json]  # as they came: the author's code is only ever given a copy
    context: Any = None  # the protocol's own, for a handler that asks for it

    @property
    def fingerprint(self) -> str:
        return digest(canonical(self.arguments))


class Replies(Protocol):
    """What an operation needs of the protocol that serves it."""

    def problem(self, answer: Answer) -> Json: ...

    def refusal(self, error: BaseException | None) -> Answer | None: ...

    def result_of(self, value: Any, codec: Codec) -> Json: ...

    def lasting(self, reply: Json) -> Json: ...

    def add(self, operation: "Operation") -> None: ...


class Operation:
    """Anything that is served. `check` and `render` are set by its protocol."""

    check: Callable[[Call], dict[str, Any]]
    render: Callable[[Any], Json]
    keyed = True

    def __init__(self, front: Replies, name: str, function: Callable[..., Any]) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise Invalid(
                "The name of a tool must be 1 to 120 ASCII letters, digits or any of _ . -, "
                f"not {shorten(repr(name))}."
            )
        self.front = front
        self.name = name
        self.function = function
        self.is_async = is_async(function)

    def face(self) -> inspect.Signature:
        """Its signature as callers see it: with no `tx`, and its annotations resolved."""
        function, own = self.function, inspect.signature(self.function)
        if any(
            p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in own.parameters.values()
        ):
            raise Invalid(f"Each parameter of {self.name} must be one that is given by name.")
        parameters = [
            p.replace(annotation=annotation_of(function, p.name), kind=p.KEYWORD_ONLY)
            for p in own.parameters.values()
            if p.name != "tx"
        ]
        returns = own.return_annotation
        returns = returns if returns is own.empty else annotation_of(function, "return")
        return inspect.Signature(parameters, return_annotation=returns)

    def values(self, call: Call) -> dict[str, Any]:
        return self.check(call._replace(arguments=copy.deepcopy(call.arguments)))

    def run(self, session: Session, call: Call) -> Script[Answer]:
        return (yield from self._once(session, call, lambda: self.act(session, call)))

    def act(self, session: Session, call: Call) -> Script[Answer]:
        """Carries out a call whose key is new, and writes its row."""
        raise NotImplementedError

    def record(self, session: Session, call: Call, refusal: Answer) -> Script[Answer]:
        """Stores a handler's error, unless a repeat has got an outcome since the rollback."""
        return (yield from self._once(session, call, lambda: self._store(session, call, refusal)))

    def _once(
        self, session: Session, call: Call, act: Callable[[], Script[Answer]]
    ) -> Script[Answer]:
        ours = yield from session.lock(call.place)
        if row := (yield from session.read(call.place)):
            same = row.fingerprint in (None, call.fingerprint)
            return self.told(row) if same else answers.CONFLICT
        return (yield from act()) if ours else answers.RUNNING

    def _store(self, session: Session, call: Call, answer: Answer) -> Script[Answer]:
        reply = answer.reply or self.front.problem(answer)
        outcome = "done" if answer.outcome == "done" else "refused"
        row = Row(outcome, None, call.fingerprint, self.front.lasting(reply))
        yield from session.insert(call.place, row)
        return answer._replace(reply=reply)

    def told(self, row: Row) -> Answer:
        return answers.of_row(row)

    def refusal(self, error: BaseException | None) -> Answer:
        if isinstance(error, Declined):
            return Answer("refused", reply=error.reply)
        if isinstance(error, Refused):
            return Answer("refused", shorten(error.reason, 2000))
        try:
            if own := self.front.refusal(error):
                return own
        except Exception as unsendable:
            error = unsendable
        if is_passing(error):
            log.warning("%s met trouble in the database, and was rolled back: %r", self.name, error)
            return answers.retry("the database could not carry it out just now")
        log.error("%s failed, and was rolled back.", self.name, exc_info=error)
        return Answer("failed", f"{self.name} failed, and nothing was done. See the server's log.")

    def status(self, session: Session, place: Place) -> Script[Answer]:
        # In this order, a call that commits in between is not taken to be absent.
        running = yield from session.is_locked(place)
        if row := (yield from session.read(place)):
            return self.told(row)
        return answers.RUNNING if running else answers.ABSENT

    def void(self, session: Session, place: Place) -> Script[Answer]:
        ours = yield from session.lock(place)
        if row := (yield from session.read(place)):
            return self.told(row)
        if not ours:
            return answers.RUNNING
        yield from session.insert(place, Row("voided"))
        return answers.VOIDED


class Handled(Operation):
    """One whose function is given the transaction."""

    def __init__(self, front: Replies, name: str, function: Callable[..., Any]) -> None:
        super().__init__(front, name, function)
        if "tx" not in inspect.signature(function).parameters:
            raise Invalid(f"{name} must take a parameter named tx: its transaction.")


class Read(Handled):
    keyed = False

    def run(self, session: Session, call: Call) -> Script[Answer]:
        yield from session.run("SET TRANSACTION READ ONLY")
        reply = yield from session.handle(
            lambda tx: self.function(**self.values(call), tx=tx), self.render
        )
        return Answer("done", reply=reply)


class Change(Handled):
    """A write, which is a reservation if it has `expires_in`."""

    def __init__(
        self,
        front: Replies,
        name: str,
        function: Callable[..., Any],
        expires_in: float | None,
        given: Collection[str],
    ) -> None:
        super().__init__(front, name, function)
        self.expires_in = expires_in
        self.sequels: dict[str, Sequel] = {}
        self.signature = Signature(name, function, None, ["tx", *given], LARGEST)

    def act(self, session: Session, call: Call) -> Script[Answer]:
        fate = "prepared" if self.expires_in else None
        kept: dict[str, Json] = {}

        def handler(tx: Any) -> Any:
            values = self.values(call) | {"tx": tx}
            if self.sequels:  # before the handler can change them
                kept["args"] = self.signature.bind((), values).stored
            return self.function(**values)

        def finish(value: Any) -> Json:
            reply = self.render(value)
            if self.sequels:
                kept["result"] = self.front.result_of(value, self.signature.result)
            return reply

        reply = yield from session.handle(handler, finish)
        row = Row("done", fate, call.fingerprint, self.front.lasting(reply), kept or None)
        yield from session.insert(call.place, row, self.expires_in)
        return Answer("done", reply=reply, fate=fate)

    def expire(self, session: Session, place: Place) -> Script[None]:
        if (yield from session.lock(place)):
            row = yield from session.read(place, to_change=True)
            if row and row.lapsed:
                yield from self.sequels["cancel"].end(session, place, row, "expired")


class Sequel(Operation):
    """An undo, a confirm or a cancel. It has a key of its own, and is given its write's."""

    def __init__(self, write: Change, role: str, function: Callable[..., Any]) -> None:
        super().__init__(write.front, f"{write.name}_{role}", function)
        self.write = write
        self.role = role
        self._fit = Fit(f"The {role} of {write.name}", function, write.signature, 1)
        named = set(inspect.signature(function).parameters)
        if "tx" not in named or named & write.signature.omitted != {"tx"}:
            raise Invalid(
                f"The {role} of {write.name} must take the result, tx and any of its arguments. "
                "It is not given the request."
            )

    def face(self) -> inspect.Signature:
        key = inspect.Parameter("key", inspect.Parameter.KEYWORD_ONLY, annotation=str)
        return inspect.Signature([key])

    def act(self, session: Session, call: Call) -> Script[Answer]:
        if problem := key_problem(key := call.arguments.get("key")):
            refusal = Answer(
                "refused", f"The key of the {self.write.name} to {self.role} {problem}."
            )
            return (yield from self._store(session, call, refusal))
        place = call.place._replace(tool=self.write.name, key=str(key))
        if not (yield from session.lock(place)):
            return answers.RUNNING
        row = yield from session.read(place, to_change=True)
        if row is None:
            yield from session.insert(place, row := Row("voided"))
        match self._verdict(row):
            case "act":
                reply = yield from self.end(session, place, row, _FATES[self.role])
                answer = Answer("done", reply=reply)
            case "skip":
                told = {"fate": row.fate or row.outcome, "result": None}
                answer = Answer("done", reply=self.render(told))
            case why:
                answer = Answer("refused", f"Cannot {self.role} this {self.write.name}: {why}.")
        return (yield from self._store(session, call, answer))

    def _verdict(self, row: Row) -> str:
        """`act`, `skip` if what it is for is so already, or else why it is refused."""
        if row.outcome != "done":
            # Only what was confirmed is undone. So this is another caller, or another database,
            # and a success would hide an effect that stands.
            return "skip" if self.role == "cancel" else "no call with that key took effect"
        if row.fate == _FATES[self.role] or (row.fate, self.role) == ("expired", "cancel"):
            return "skip"
        if row.lapsed and self.role == "confirm":
            return "it is expired"
        if row.fate != (None if self.role == "undo" else "prepared"):
            return f"it is {row.fate or 'no reservation'}"
        return "act" if row.kept else "its arguments and result are not kept"

    def end(self, session: Session, place: Place, row: Row, fate: str) -> Script[Json]:
        def handler(tx: Any) -> Any:
            signature = self.write.signature
            values = signature.values(row.kept["args"], None) | {"tx": tx}
            return self._fit.call(values, signature.result.restore(row.kept["result"]))

        def finish(value: Any) -> Json:
            return self.render({"fate": fate, "result": self.front.result_of(value, _ANYTHING)})

        reply = yield from session.handle(handler, finish)
        yield from session.end(place, row._replace(fate=fate))
        return reply


def arguments_problem(arguments: dict[str, Json]) -> str | None:
    try:
        _ARGUMENTS.store(arguments)
    except Invalid as error:
        return str(error)
    return None


def key_problem(key: object) -> str | None:
    if key is None:
        return "is missing"
    if not isinstance(key, str) or not 0 < len(key) <= 255 or not key.isprintable():
        return "must be text of 1 to 255 printable characters"
    return None


class Write(Generic[P, R]):
    """A handler behind the barrier. Calling it calls the function itself, with your own `tx`."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self.__name__, self.__doc__ = change.name, change.function.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._change.function(*args, **kwargs)
        return result

    def undo(self, function: F, /) -> F:
        """Declares what neutralizes it. That takes the result, `tx`, and any of the arguments."""
        return self._add("undo", function)

    def confirm(self, function: F, /) -> F:
        """Declares what makes a reservation final."""
        return self._add("confirm", function)

    def cancel(self, function: F, /) -> F:
        """Declares what releases a reservation, on request or when it expires."""
        return self._add("cancel", function)

    def _add(self, role: str, function: F) -> F:
        change = self._change
        if (role == "undo") == bool(change.expires_in):
            raise Invalid(
                f"{change.name} cannot have this {role}: a reservation has expires_in, a confirm "
                "and a cancel, and any other write can have an undo."
            )
        sequel = Sequel(change, role, function)
        change.front.add(sequel)
        change.sequels[role] = sequel
        return function
