"""What serving the barrier takes in any protocol."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

from .._app.declare.tool_types import Duration
from .._app.values.codec import Codec
from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.records.identity import digest, shorten
from .._core.records.types import Json
from . import _answers as answers
from . import _contract as contract
from ._answers import Answer
from ._barrier import Barrier
from ._contract import STATUS, VOID, Dialect
from ._operations import Call, Change, Operation, Read, Sequel, arguments_problem, key_problem
from ._table import Place


class Declaration(TypedDict, total=False):
    name: str
    key: str | Sequence[str]
    contract: Mapping[str, Any]


class Front:
    """A protocol fills in how operations are listed, and how replies look."""

    protocol: str
    dialect: Dialect

    def __init__(self, barrier: Barrier) -> None:
        if not isinstance(barrier, Barrier):
            raise Invalid(f"Give a kit.Barrier, not {shorten(repr(barrier), 60)}.")
        if barrier._fronts.setdefault(self.protocol, self) is not self:
            raise Invalid(
                f"The barrier {barrier.name} is already served over {self.protocol}, and the two "
                "would share their keys. Make another, with another name."
            )
        self.barrier = barrier
        self.operations: dict[str, Operation] = {}
        self._declared: dict[str, dict[str, Json]] = {}
        self._contracts: dict[str, Json] | None = None

    def serve(self, operation: Operation, how: Any) -> None:
        """Lists an operation, and gives it `check` and `render`."""
        raise NotImplementedError

    def problem(self, answer: Answer) -> Json:
        """The reply for an answer that has only a message."""
        raise NotImplementedError

    def refusal(self, error: BaseException | None) -> Answer | None:
        """For the exceptions with which this protocol's handlers refuse on purpose."""
        raise NotImplementedError

    def result_of(self, value: Any, codec: Codec) -> Json:
        """What a function returned, as JSON. Raises `Declined` if that is an error reply."""
        raise NotImplementedError

    def lasting(self, reply: Json) -> Json:
        """A reply without what is only for the request at hand."""
        return reply

    def shown(self, reply: Json) -> Json:
        """A stored reply, as a status gives it."""
        return reply

    def add(
        self, operation: Operation, how: Any = None, declared: Declaration | None = None
    ) -> None:
        name = operation.name
        if name in (*self.operations, STATUS, VOID):
            raise Invalid(f"There is already a tool named {name}. Give one another with name=.")
        if declared is not None:
            self._declared[name] = self._checked(operation, declared)
        self.serve(operation, how)
        self.operations[name], self._contracts = operation, None

    def change(
        self,
        function: Callable[..., Any],
        expires_in: Duration | None,
        given: Collection[str],
        declared: Declaration,
    ) -> Change:
        life = None if expires_in is None else seconds("expires_in", expires_in)
        if life == 0:
            raise Invalid("expires_in must be more than zero.")
        return Change(self, declared.get("name") or function.__name__, function, life, given)

    def _checked(self, operation: Operation, declared: Declaration) -> dict[str, Json]:
        name, more = operation.name, dict(declared.get("contract", {}))
        if strange := declared.keys() - Declaration.__annotations__.keys():
            raise Invalid(f"{name} has no option {min(strange)}.")
        if strange := more.keys() - set(contract.DECLARABLE):
            known = ", ".join(contract.DECLARABLE)
            raise Invalid(f"The contract of {name} can add {known}, but not {min(strange)}.")
        key = declared.get("key", ())
        if key := [key] if isinstance(key, str) else list(key):
            more["key"] = key
        if strange := set(key) - operation.face().parameters.keys():
            raise Invalid(f"key={min(strange)!r} is not a parameter of {name}.")
        contract.of_write(name, more, {}, self.dialect, self.barrier._terms)
        return more

    def contracts(self) -> dict[str, Json]:
        """Made late, as a write gets its hooks after it is declared. Raises `Invalid`."""
        if self._contracts is None:
            own = {name: self._contract(operation) for name, operation in self.operations.items()}
            self._contracts = own | {STATUS: contract.HOOK | contract.READ, VOID: contract.HOOK}
        return self._contracts

    def _contract(self, operation: Operation) -> Json:
        if isinstance(operation, Read | Sequel):
            return contract.READ if isinstance(operation, Read) else contract.HOOK
        declared, sequels = dict(self._declared[operation.name]), {}
        if isinstance(operation, Change):
            sequels = {role: sequel.name for role, sequel in operation.sequels.items()}
            declared |= {"expires_in": operation.expires_in} if operation.expires_in else {}
        return contract.of_write(
            operation.name, declared, sequels, self.dialect, self.barrier._terms
        )

    def _place(self, caller: str, tool: str, key: str) -> Place:
        named = digest(caller.encode(errors="backslashreplace").decode())
        return Place(self.barrier.name, self.protocol, named, tool, key)

    async def call(
        self, operation: Operation, caller: str, key: Any, arguments: dict[str, Json], context: Any
    ) -> Answer:
        self.contracts()
        if operation.keyed and (problem := key_problem(key)):
            return Answer("rejected", f"Nothing was done: the call's key {problem}.")
        if problem := arguments_problem(arguments):
            return Answer("rejected", f"{problem} Nothing was done.")
        call = Call(self._place(caller, operation.name, key), arguments, context)
        return await self.barrier._call(operation, call)

    async def find(self, hook: str, caller: str, tool: Any, key: Any) -> Answer | dict[str, Json]:
        """A status or a void. It gives an `Answer` only if it cannot tell."""
        operation = self.operations.get(tool) if isinstance(tool, str) else None
        if operation is None or not operation.keyed:
            return Answer("rejected", f"There is no write named {shorten(repr(tool), 130)}.")
        if problem := key_problem(key):
            return Answer("rejected", f"The key {problem}.")
        ask = operation.void if hook == VOID else operation.status
        work = partial(ask, place=self._place(caller, tool, key))
        answer = await self.barrier._ask(work, waits=hook == VOID)
        if answer.outcome in ("retry", "unknown"):
            return answer
        reply = answer.reply
        if reply is None and answer.outcome in ("pruned", "refused"):
            # Whoever is given this as the result must not take it for a failure.
            reply = self.problem(
                answers.PRUNED._replace(outcome="done") if answer.outcome == "pruned" else answer
            )
        return {
            "outcome": answer.outcome,
            "fate": answer.fate,
            "message": answer.message,
            "reply": reply and self.shown(reply),
        }


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
