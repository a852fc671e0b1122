"""The names and signatures of the public modules."""

import ast
import enum
import importlib
import inspect
import pkgutil
import textwrap
import types
import typing

import stripe

import onceward
from onceward._app.declare.tool_types import Hooks, UndoHooks
from onceward._core.errors import Exposure, Residue
from onceward.connectors.issues import Issues
from onceward.connectors.smtp import SMTP
from onceward.connectors.stripe import Stripe

from .snapshot import REQUIRED

# Users are handed these without naming them, so only their attributes are promised.
HANDED_OUT = {
    "onceward.Tool.undo()": UndoHooks,
    "onceward.Tool.confirm()": Hooks,
    "onceward.Status.residue[]": Residue,
    "onceward.Status.exposed[]": Exposure,
}
MADE_BY_US = {*HANDED_OUT, "onceward.Block", "onceward.kit.Write", "onceward.testing.Trial"}
SPECIAL = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def public_modules(package=onceward):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def describe():
    modules = list(public_modules())
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }
    surface = {module.__name__: ["module"] for module in modules}
    return surface | of_objects(named | HANDED_OUT) | _connectors_tools()


def _connectors_tools():
    """Making a connector reaches no provider. A tool's name scopes its keys, so it must stay."""
    app, surface = onceward.App("shop"), {}
    for connector in (
        Issues(app, "https://forge.example", "token"),
        SMTP(app, "smtp://mail.example", sender="shop@mail.example"),
        Stripe(app, stripe.StripeClient("sk_test_none")),
    ):
        kind = type(connector)
        for attribute, tool in vars(connector).items():
            if not attribute.startswith("_"):
                name = f"{kind.__module__}.{kind.__name__}.{attribute}"
                surface |= _of_function(name, [tool])
                surface[name].append(f"the tool {tool._declared.contract.tool}")
    return surface


def of_objects(named):
    surface = {}
    for name, value in named.items():
        if isinstance(value, type):
            surface |= _of_class(name, value, named)
        elif callable(value):
            surface |= _of_function(name, [value])
        else:
            surface[name] = ["constant"]
    return surface


def members(kind):
    """Each public attribute, with its function if it is a method. Not what a framework defines."""
    ours = [base for base in kind.__mro__ if _home(base) == _home(kind)]
    theirs = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    found = {}
    for base in reversed(ours):
        found |= dict.fromkeys([*inspect.get_annotations(base), *_set_on_self(base)])
        for name, value in vars(base).items():
            if isinstance(value, classmethod | staticmethod):
                value = value.__func__
            # In a protocol, an overloaded method has no body that could be inspected.
            key = types.SimpleNamespace(
                __module__=base.__module__, __qualname__=f"{base.__qualname__}.{name}"
            )
            forms = [*typing.get_overloads(key)] or [value]
            found[name] = forms if inspect.isfunction(value) else None
    public = (name for name in found if name in SPECIAL or not name.startswith("_"))
    return {name: found[name] for name in public if name not in theirs}


def _of_class(name, kind, named):
    bases = [other for other, base in named.items() if base in kind.__mro__[1:]]
    bases = [base for base in bases if base not in HANDED_OUT] + _foreign_bases(kind)
    surface = {}
    if name not in MADE_BY_US and typing.Protocol not in kind.__bases__:
        surface = _of_function(name, [kind.__init__], method=True)
    surface[name] = ["class", *(f"a {base}" for base in bases)]
    for member, forms in members(kind).items():
        if forms and member not in SPECIAL[1:]:
            surface |= _of_function(f"{name}.{member}", forms, method=True)
        else:
            surface[f"{name}.{member}"] = []
    return surface


def _home(kind):
    return kind.__module__.partition(".")[0]


def _foreign_bases(kind):
    ours = [base for base in kind.__mro__ if _home(base) == _home(kind)]
    bases = {parent for base in ours for parent in base.__bases__ if parent not in ours}
    bases -= {object, typing.Generic, typing.Protocol}
    return sorted(f"{_home(base)}.{base.__name__}".removeprefix("builtins.") for base in bases)


def _set_on_self(kind):
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _of_function(name, forms, method=False):
    """What any overload takes. It is required only if all of them require it."""
    each = [dict(_parameters(form, method)) for form in forms]
    surface = {name: ["async" if inspect.iscoroutinefunction(forms[0]) else "plain"]}
    for parameter in dict.fromkeys(parameter for form in each for parameter in form):
        traits = dict.fromkeys(trait for form in each for trait in form.get(parameter, ()))
        if not all(REQUIRED in form.get(parameter, ()) for form in each):
            traits.pop(REQUIRED, None)
        surface[f"{name} {parameter}"] = list(traits)
    return surface


def _parameters(function, method):
    parameters = list(inspect.signature(function).parameters.values())[method:]
    for place, parameter in enumerate(parameters, 1):
        name, kind = parameter.name, parameter.kind
        if kind is parameter.VAR_POSITIONAL:
            yield "*", [f"position {place}"]
        elif kind is parameter.VAR_KEYWORD:
            yield from _options(parameter.annotation)
        elif kind is parameter.POSITIONAL_ONLY:
            yield f"#{place}", _default(parameter)
        elif not name.startswith("_"):
            position = [] if kind is parameter.KEYWORD_ONLY else [f"position {place}"]
            yield name, [*position, "keyword", *_default(parameter)]


def _options(annotation):
    if typing.get_origin(annotation) is not typing.Unpack:
        yield "**", []
        return
    (options,) = typing.get_args(annotation)
    for key in options.__annotations__:
        yield key, ["keyword", *[REQUIRED] * (key in options.__required_keys__)]


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return [REQUIRED]
    plain = isinstance(value, str | int | float | tuple | enum.Enum | None)
    return [f"default {value!r}"] if plain else []
