"""A framework's tool as one of the app's, from a contract that is given by its name.

Its hooks are known from the start, so any worker can look it up or undo it. The tool itself takes
what only the framework has, so each call brings the way to run it.
"""

import contextlib
import dataclasses
import functools
import inspect
import keyword
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..._app.app import App
from ..._app.declare import secret_marks
from ..._app.declare.signature import Bound, Fit, Signature
from ..._app.declare.tool_options import CallTerms, contract_of
from ..._app.declare.tool_types import ToolOptions
from ..._app.tool import Declared
from ..._app.values.codec import Codec, annotation_of, is_plain
from ..._app.values.exact.defaulted import listed
from ..._core.effect.evidence import Reply
from ..._core.errors import Invalid
from ..._core.records import notes
from ..._core.records.defaults import OPTIONAL
from ..._core.records.identity import canonical, plain
from ..._core.records.types import Json
from ..._runtime.ports import Order
from .sender import Erred
from .tenancy import Tenancy

SEND, REST = "onceward_send", "onceward_rest"  # parameters that no tool has

_HOOKS = ("lookup", "void", "classify")
_OWN = ("undo", "refusals", "repeatable", "delegates")
_OPTIONS = ToolOptions.__optional_keys__ - {"omit", "expires_in"}
_Parameter = inspect.Parameter


class Arguments(Signature):
    """Has a parameter for each name that the contract uses, and stores whatever a call has."""

    def __init__(
        self, name: str, key: Any, kinds: dict[str, Any], max_bytes: int, secret: list[str]
    ) -> None:
        def function() -> None: ...

        parameters = [_Parameter(n, _Parameter.KEYWORD_ONLY) for n in (*kinds, SEND)]
        parameters.append(_Parameter(REST, _Parameter.VAR_KEYWORD))
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        super().__init__(name, function, key, (), max_bytes, secret)
        self.kinds = {n: Codec(f"The argument {n!r}", kind, max_bytes) for n, kind in kinds.items()}
        self._whole = Codec(f"The arguments of {name}", Any, max_bytes, False, self.secret)

    @property
    def keyed_by(self) -> list[str]:
        return [name for name in super().keyed_by if name in self.kinds]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        stored = self._whole.store(kwargs)
        values = self.values(stored, None)
        return Bound(values, stored, (), *self._key(values, dict.fromkeys(self.kinds) | stored))

    def of_model(
        self, args: dict[str, Any], passed: Collection[str], properties: Mapping[str, Any]
    ) -> Bound:
        """Notes what has its default in the tool's schema, and so is no part of its identity."""
        bound, paths = self.bind((), args), []
        for name, stored in bound.stored.items():
            schema = properties.get(name)
            has_default = isinstance(schema, Mapping) and "default" in schema
            if has_default and canonical(properties[name]["default"]) == canonical(plain(stored)):
                paths += [name, OPTIONAL + name] if name in passed else [name]
            elif name not in passed:
                paths.append(OPTIONAL + name)
            if name in args and not is_plain(args[name]):
                paths += listed(args[name], notes.with_data(stored), name)
        return bound._replace(defaulted=tuple(paths))

    def corrected(self, name: str, value: Any) -> Json:
        return self._whole.store(value)

    def values(self, stored: dict[str, Json], given: dict[str, Any] | None) -> dict[str, Any]:
        named = {name: codec.fitted(stored.get(name)) for name, codec in self.kinds.items()}
        rest = {name: value for name, value in stored.items() if name not in named}
        if given:
            named[SEND] = functools.partial(given[SEND], stored)
        return {**named, REST: rest}


class Results(Codec):
    """Stores what `pack` makes of a result. An undo gets that, as the type that it annotates.

    It is plain JSON, as a model reads it. An object that has none, such as Stripe's, is stored
    with notes, and an undo gets it as it was.
    """

    def __init__(self, name: str, pack: Callable[[Any], Any], kind: Any, max_bytes: int) -> None:
        super().__init__(f"The result of {name}", Any, max_bytes, replayed=False)
        self._pack = pack
        self._undone = Codec(f"The result of {name}", kind, max_bytes)

    def packed(self, value: Any) -> Any:
        return self._pack(value)

    def store(self, value: Any) -> Json:
        try:
            return super().store(self._pack(value))
        except Invalid:
            return self._undone.store(self._pack(value))

    def restore(self, stored: Json) -> Any:
        return plain(stored)

    def revive(self, stored: Json, value: tuple[Any, ...]) -> Any:
        is_json = plain(stored) == stored
        return self._undone.fitted(plain(stored)) if is_json else self._undone.restore(stored)


def _send(*, onceward_send: Callable[[], Any]) -> Any:
    return onceward_send()


async def _send_async(*, onceward_send: Callable[[], Any]) -> Any:
    return await onceward_send()


class Foreign(Declared):
    def __init__(
        self, app: App, name: str, terms: Mapping[str, Any], pack: Callable[[Any], Any]
    ) -> None:
        options = {"name": name} | {k: v for k, v in terms.items() if k in _OPTIONS}
        self.tenancy = Tenancy(name, options.pop("tenant", None), terms.get("key") is not None)
        contract = contract_of(_send, options, ToolOptions)
        undo = terms.get("undo") or {}
        undo = dict(undo) if isinstance(undo, Mapping) else {"call": undo}
        if undo and not callable(undo.get("call")):
            raise Invalid(f'The undo of {name} must be a function, or a dict with one as "call".')
        kinds, result = _named(terms, undo)
        secret = secret_marks.named(name, terms.get("secret", ()))
        if strange := [arg for arg in secret if not arg.isidentifier() or keyword.iskeyword(arg)]:
            raise Invalid(f"secret={strange[0]!r} of {name} is not the name of a parameter.")
        kinds = dict.fromkeys(secret, Any) | kinds
        self.arguments = Arguments(contract.tool, terms.get("key"), kinds, app._max_bytes, secret)
        contract = dataclasses.replace(contract.hiding(self.arguments.secret), needs_run=True)
        super().__init__(app, _send, contract, self.arguments, CallTerms(self.arguments, options))
        self.result = Results(contract.tool, pack, result, app._max_bytes)
        self.terms = terms
        self._async = Fit(name, _send_async, self.arguments)
        _add_hooks(self, name, terms, _HOOKS)
        if undo:
            hooks = (*_HOOKS, "verify")
            own = {k: v for k, v in undo.items() if k not in ("call", *hooks)}
            undone = self.undo(undo["call"], **{"name": f"{contract.tool}.undo", **own})
            _add_hooks(undone, f"the undo of {name}", undo, hooks)

    def require_fit(self, parameters: Collection[str]) -> None:
        if strange := [name for name in self.arguments.kinds if name not in parameters]:
            raise Invalid(
                f"The contract of {self.contract.tool} uses {strange[0]!r}, which is not an "
                f"argument that the model gives it. Those are: {', '.join(parameters) or 'none'}."
            )

    def can(self, hook: str, live: Any) -> bool:
        return live is not None if hook == "send" else super().can(hook, live)

    def _read_reply(self, hook: str, fit: Fit, value: Any) -> tuple[Reply, Any]:
        if isinstance(value, Erred):
            return Reply("uncertain", value.note), None
        return super()._read_reply(hook, fit, value)

    def _fit(self, order: Order) -> Fit:
        is_async = order.hook == "send" and order.live and order.live.values[SEND].is_async
        return self._async if is_async else super()._fit(order)


def checked(name: str, terms: Any) -> Mapping[str, Any]:
    if not isinstance(terms, Mapping):
        raise Invalid(f"The contract of {name} must be a dict, not {type(terms).__name__}.")
    known = sorted({*_OPTIONS, *_HOOKS, *_OWN})
    if unknown := [option for option in terms if option not in known]:
        raise Invalid(
            f"{name} cannot have the option {unknown[0]!r}. Its options are: {', '.join(known)}."
        )
    for flag in ("read_only", "delegates", "repeatable"):
        if not isinstance(terms.get(flag, False), bool):
            raise Invalid(f"{flag} of {name} must be True or False, not {terms[flag]!r}.")
        if flag != "repeatable" and terms.get(flag) and len(terms) > 1:
            raise Invalid(f"{name} is {flag}, so it is no effect and can have no other option.")
    kinds = terms.get("refusals", ())
    if not isinstance(kinds, tuple | list) or not all(
        isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds
    ):
        raise Invalid(f"refusals of {name} must be a list of exception classes.")
    return dict(terms)


def _add_hooks(tool: Any, name: str, terms: Mapping[str, Any], hooks: Collection[str]) -> None:
    for hook in hooks:
        if (given := terms.get(hook)) is None:
            continue
        options = dict(given) if isinstance(given, Mapping) else {"call": given}
        function = options.pop("call", None)
        allowed = {"retained_for"} if hook == "lookup" else set()
        if not callable(function) or options.keys() - allowed:
            raise Invalid(f"The {hook} of {name} must be a function.")
        getattr(tool, hook)(function, **options)


def _named(terms: Mapping[str, Any], undo: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The arguments that a contract uses, and the result, as its functions annotate them."""
    key, resource = terms.get("key"), terms.get("resource")
    names = [key] if isinstance(key, str) else list(key) if isinstance(key, list | tuple) else []
    if isinstance(resource, str):
        with contextlib.suppress(ValueError):  # `Terms` says what is wrong with it
            names += [field for _, field, _, _ in string.Formatter().parse(resource) if field]
    kinds: dict[str, Any] = {n: Any for n in names if isinstance(n, str) and n.isidentifier()}
    result = Any
    takers = [(terms.get(hook), 0) for hook in ("key", "resource", "approval", "lookup", "void")]
    takers += [(undo.get(hook), 1) for hook in ("call", "lookup", "void", "verify")]
    for given, leading in takers:
        function = given.get("call") if isinstance(given, Mapping) else given
        if not callable(function):
            continue
        for number, parameter in enumerate(inspect.signature(function).parameters.values()):
            name, kind = parameter.name, annotation_of(function, parameter.name)
            if number < leading:
                result = kind if result is Any else result
            elif parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
                continue
            elif kinds.get(name, Any) is Any:
                kinds[name] = kind
    return kinds, result
