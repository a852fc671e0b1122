"""A function's parameters: which are stored, which make its key, and how to call it again."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ..._core.errors import Invalid
from ..._core.records import defaults, notes
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..values.codec import Codec, annotation_of, is_plain
from ..values.exact.defaulted import listed
from . import business_keys, secret_marks

KeySpec: TypeAlias = str | Sequence[str] | Callable[..., Any] | None

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


class Bound(NamedTuple):
    """One call's arguments by name: the objects given, and their stored form."""

    values: dict[str, Any]
    stored: dict[str, Json]
    defaulted: Collection[str]  # paths, as `_core.defaults` reads them
    key: str | None
    former_keys: Sequence[str] = ()  # other texts under which the key may have been stored


class Signature:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        key: KeySpec,
        omit: str | Sequence[str],
        max_bytes: int,
        secret: str | Sequence[str] = (),
    ) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid(f"{name} is a generator, so calling it would do nothing. Return a value.")
        self.name = name
        self._function = function
        self._max_bytes = max_bytes
        self._signature = inspect.signature(function)
        self.parameters = self._signature.parameters
        self.names = list(self.parameters)
        kinds = {parameter.kind for parameter in self.parameters.values()}
        self.all_positional = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD}
        self._by_position = [
            name for name, p in self.parameters.items() if p.kind is not _Parameter.KEYWORD_ONLY
        ]
        self.is_method = self.names[:1] in (["self"], ["cls"])
        self.omitted = {*self._known("omit", omit), *self.names[: int(self.is_method)]}
        self.keyed = key is not None
        self._key_function = Fit(f"The key of {name}", key, self) if callable(key) else None
        self._key_names = [] if key is None or callable(key) else self._known("key", key)
        if key is not None and not (self._key_function or self._key_names):
            raise Invalid(f"The key of {name} names no argument.")
        if both := self.omitted.intersection(self._key_names):
            raise Invalid(f"{both.pop()!r} cannot be both the key of {name} and omitted from it.")
        self.secret = self._marks(self._known("secret", secret_marks.named(name, secret)))
        self.require_open(f"the key of {name}", self._key_function or self._key_names)
        self._defaults = [
            (name, parameter.default)
            for name, parameter in self.parameters.items()
            if parameter.default is not parameter.empty and name not in self.omitted
        ]
        self._whole = Codec(f"The arguments of {name}", Any, max_bytes, False, self.secret)

    def _marks(self, named: list[str]) -> tuple[str, ...]:
        if both := self.omitted.intersection(named):
            raise Invalid(
                f"{both.pop()!r} of {self.name} is omitted, so it is never stored and cannot be "
                "secret too. Choose one."
            )
        return tuple(
            dict.fromkeys(
                secrets.path(name, *steps)
                for name in self.names
                if name not in self.omitted
                for steps in ([()] if name in named else secret_marks.places(self._kind(name)))
            )
        )

    def require_open(self, what: str, maker: "Fit | Collection[str]") -> None:
        """A function may take an argument with a secret inside it. What it returns is checked."""
        whole = isinstance(maker, Fit)
        for mark in self.secret:
            name = secrets.argument(mark)
            taken = name in (maker.names if isinstance(maker, Fit) else maker)
            if taken and not (whole and mark != secrets.path(name)):
                raise secrets.shown_as(what, f"The secret argument {name!r}")

    @property
    def keyed_by(self) -> list[str]:
        return self._key_function.takes if self._key_function else self._key_names

    def corrected(self, name: str, value: Any) -> Json:
        """The stored form of a value that a person gives for an argument, or has given."""
        if (codec := self._codecs.get(name)) is None:
            return self._whole.store(value)
        if notes.split(value)[1]:
            codec.require_known_fields(notes.plain(value), codec.check(value, strict=True))
            return value
        is_typed = self.secret and any(True for _ in secret_marks.held_in(value))
        view = notes.plain(codec.store(value)) if is_typed else self._whole.store(value)
        return codec.store_correction(value, view)

    def _known(self, option: str, names: str | Sequence[str]) -> list[str]:
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            if name not in self.parameters:
                raise Invalid(
                    f"{option}={name!r} is not a parameter of {self.name}, "
                    f"which has: {', '.join(self.names) or 'none'}."
                )
        return listed

    def _kind(self, name: str) -> Any:
        kind, parameter = annotation_of(self._function, name), self.parameters[name]
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            return tuple[kind, ...]  # type: ignore[valid-type]
        if parameter.kind is _Parameter.VAR_KEYWORD:
            return dict[str, kind]  # type: ignore[valid-type]
        return kind

    def _codec(self, name: str, kind: Any) -> Codec:
        inner = [m.partition("/")[2] for m in self.secret if secrets.argument(m) == name]
        return Codec(f"The argument {name!r} of {self.name}", kind, self._max_bytes, secret=inner)

    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        return {n: self._codec(n, self._kind(n)) for n in self.names if n not in self.omitted}

    def open_codecs(self) -> dict[str, Codec]:
        """For the arguments that hold no secret.

        They are made anew, since a name in an annotation may be defined only before the first call.
        """
        hidden = {*self.omitted, *map(secrets.argument, self.secret)}
        return {n: self._codec(n, self._kind(n)) for n in self.names if n not in hidden}

    @cached_property
    def result(self) -> Codec:
        return self.result_of(self.name, self._function)

    def result_of(self, name: str, function: Callable[..., Any]) -> Codec:
        return Codec(f"The result of {name}", annotation_of(function, "return"), self._max_bytes)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        if self.all_positional and not kwargs and len(args) == len(self.names):
            values = dict(zip(self.names, args, strict=True))
        else:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            values = bound.arguments
        stored = {name: codec.store(values[name]) for name, codec in self._codecs.items()}
        if len(stored) > 1:
            self._whole.limit(stored)
        defaulted = self._defaulted(values, stored, {*self._by_position[: len(args)], *kwargs})
        return Bound(values, stored, defaulted, *self._key(values, stored))

    def _defaulted(
        self, values: dict[str, Any], stored: dict[str, Json], passed: Collection[str]
    ) -> tuple[str, ...]:
        paths = []
        for name, default in self._defaults:
            if type(values[name]) is type(default) and values[name] == default:
                paths += [name, defaults.OPTIONAL + name] if name in passed else [name]
        for name, item in stored.items():
            if not is_plain(values[name]):
                paths += listed(values[name], notes.with_data(item), name)
        return tuple(paths)

    def _key(
        self, values: dict[str, Any], stored: dict[str, Json]
    ) -> tuple[str | None, Sequence[str]]:
        """The key's normal text, and its former ones."""
        if self._key_function:
            key = self._key_function.call(values)
            parts = key if isinstance(key, tuple) else (key,)
            codec = Codec(f"The key of {self.name}", Any, self._max_bytes, replayed=False)
            text, former = business_keys.forms(
                self.name, parts, [codec.store(part) for part in parts]
            )
            found = secrets.in_args(stored, self.secret)
            for spelling in (text, *former):
                found.require_outside(f"the key of {self.name}", spelling)
            return text, former
        if names := self._key_names:
            typed = [self._codecs[name].fitted(values[name]) for name in names]
            return business_keys.forms(
                self.name, typed, [notes.split(stored[name])[0] for name in names]
            )
        return None, ()

    def values(self, stored: dict[str, Json], given: dict[str, Any] | None) -> dict[str, Any]:
        """Arguments as they were stored, plus the omitted ones if a caller has `given` them."""
        values = {name: given[name] for name in self.omitted} if given else {}
        for name, codec in self._codecs.items():
            if name not in stored:
                continue  # a parameter that the code has gained since keeps its default
            if given is None:
                values[name] = codec.restore(stored[name])
            elif given[name] is stored[name]:
                values[name] = given[name]
            else:
                values[name] = codec.revive(stored[name], (given[name],))
        return values


class Fit:
    """Calls a function with those of a signature's arguments that it takes.

    It takes them by name; or by position, if it names them otherwise and takes them all.
    `leading` counts first parameters that are given apart, such as an undo's result.
    """

    def __init__(
        self,
        what: str,
        function: Callable[..., Any],
        source: Signature,
        leading: int = 0,
        first: str = "result",
    ) -> None:
        self.function = function
        self.is_async = is_async(function)
        self._source = source
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        fixed = [p for p in parameters if p.kind not in _VARIADIC]
        self._rest = {p.kind for p in parameters} & set(_VARIADIC)
        self._leading = [p.name for p in fixed[:leading]]
        own = fixed[leading:]
        self._names = {p.name: p.name for p in own if p.name in source.parameters}
        strange = [p.name for p in own if p.name not in self._names and p.default is p.empty]
        if strange and not self._names and len(own) == len(source.names):
            self._names = dict(zip((p.name for p in own), source.names, strict=True))
        elif (
            strange or len(self._leading) < leading or {*self._leading} & {*source.names} - {first}
        ):
            takes = ", ".join([first] * leading + source.names) or "nothing"
            raise Invalid(f"{what} must take the arguments of {source.name}: {takes}.")
        self._positional = [p for p in own if p.kind is not _Parameter.KEYWORD_ONLY]
        in_order = [p.name for p in self._positional] == source.names and not self._rest
        self._simple = source.names if in_order and source.all_positional else None
        self.names = list(self._names.values())
        self.takes = source.names if self._rest else self.names
        self.needs_caller = bool(source.omitted.intersection(self.takes))

    def arguments(self, values: dict[str, Any], *leading: Any) -> tuple[list[Any], dict[str, Any]]:
        if self._simple and len(values) == len(self._simple):
            return [*leading, *map(values.__getitem__, self._simple)], {}
        kwargs = {own: values[name] for own, name in self._names.items() if name in values}
        args = list(leading)
        for parameter in self._positional:
            if parameter.name not in kwargs and parameter.default is parameter.empty:
                raise Invalid(f"The stored call of {self._source.name} has no {parameter.name!r}.")
            args.append(kwargs.pop(parameter.name, parameter.default))
        if self._rest:
            self._add_rest(values, args, kwargs)
        return args, kwargs

    def _add_rest(self, values: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        by_position = _Parameter.VAR_POSITIONAL in self._rest
        by_name = _Parameter.VAR_KEYWORD in self._rest
        for name, parameter in self._source.parameters.items():
            if name in self._names.values() or name not in values:
                continue
            if parameter.kind is _Parameter.VAR_POSITIONAL:
                args += values[name] if by_position else ()
            elif parameter.kind is _Parameter.VAR_KEYWORD:
                kwargs |= values[name] if by_name else {}
            elif by_position and parameter.kind is not _Parameter.KEYWORD_ONLY:
                args.append(values[name])
            elif by_name:
                kwargs[name] = values[name]

    def call(self, values: dict[str, Any], *leading: Any) -> Any:
        args, kwargs = self.arguments(values, *leading)
        return self.function(*args, **kwargs)


def is_async(function: Callable[..., Any]) -> bool:
    """Looks through decorators, which may hide a coroutine function behind a plain wrapper."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        inspect.unwrap(function)
    )
