"""Whose effect it is. Two tenants never share one, whatever their keys."""

import contextlib
import enum
import re
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Final, Literal, TypeAlias

from .._core.errors import Conflict, Invalid
from .._core.records.identity import normal_text, shorten
from .declare.signature import Fit, Signature, is_async
from .execute import handover
from .scope import restore

LONGEST = 128

# An omitted parameter that is named or annotated so may stand for another customer in each call.
_CONTEXT = re.compile(r"ctx|context|config$|runtime$|deps$|request$|tenant", re.IGNORECASE)


class Sharing(enum.Enum):
    SHARED = "shared"

    def __repr__(self) -> str:
        return "onceward.SHARED"


SHARED: Final[Literal[Sharing.SHARED]] = Sharing.SHARED
"""As a `tenant`: one key is one effect, whoever asks for it."""

TenantSpec: TypeAlias = str | Callable[..., Any] | Sharing | None

ambient: ContextVar[str | None] = handover.carry(ContextVar("onceward tenant", default=None))


@contextlib.contextmanager
def tenant(name: str | int | uuid.UUID) -> Iterator[None]:
    """Makes the effects, workflows and messages that are asked for inside it that tenant's."""
    token = ambient.set(_checked("A tenant", name))
    try:
        yield
    finally:
        restore(token)


def escaped(name: str) -> str:
    """For use in front of a colon."""
    return name.replace("%", "%25").replace(":", "%3A")


def require_own(workflow_id: str) -> None:
    owner, name = workflow_id.partition(":")[0].partition("@")[2], ambient.get()
    if name and owner and ":" in workflow_id and owner != escaped(name):
        raise Conflict(f"The workflow {workflow_id} is another tenant's.", workflow_id=workflow_id)


class Tenancy:
    """Reads the option `tenant` of a tool or a workflow, and gives the tenant of each call."""

    def __init__(self, signature: Signature, option: TenantSpec, is_effect: bool = True) -> None:
        self._name, self._option = signature.name, option
        self._rule: Fit | None = None
        self.takes: list[str] = []
        what = f"tenant of {signature.name}"
        if isinstance(option, str):
            if option not in signature.parameters:
                raise Invalid(
                    f"tenant={option!r} is not a parameter of {signature.name}, which has: "
                    f"{', '.join(signature.names) or 'none'}."
                )
            self.takes = [option]
        elif callable(option) and option is not tenant:
            if is_async(option):
                raise Invalid(f"The {what} must be a plain function.")
            self._rule = Fit(f"The {what}", option, signature)
            self.takes = self._rule.takes
        elif option is None and is_effect:
            _require_no_hidden_owner(signature)
        elif option not in (None, SHARED, tenant):
            raise Invalid(
                f"The {what} must be an argument's name, a function, onceward.tenant or "
                f"onceward.SHARED, not {shorten(repr(option))}."
            )
        signature.require_open(f"the {what}", self._rule or self.takes)

    def is_set(self, ambient: str | None) -> bool:
        return self._option is not SHARED and bool(self._option or ambient)

    def of(self, values: dict[str, Any]) -> str | None:
        what = f"The tenant of {self._name}"
        if self._rule:
            return _checked(what, self._rule.call(values))
        if isinstance(self._option, str):
            return _checked(what, values.get(self._option))
        if self._option is tenant and ambient.get() is None:
            raise Invalid(f"{self._name} needs a tenant. Call it inside `with ow.tenant(name):`.")
        return None if self._option is SHARED else ambient.get()


def _require_no_hidden_owner(signature: Signature) -> None:
    """Order 7 of one merchant is not order 7 of another, and a key alone cannot tell them apart."""
    written = {name: str(signature.parameters[name].annotation) for name in signature.omitted}
    hidden = [
        name
        for name in signature.names
        if name in written
        if (signature.is_method and name == signature.names[0])
        or _CONTEXT.search(name)
        or _CONTEXT.search(written[name].partition("[")[0].rstrip("'>").rpartition(".")[2])
    ]
    if signature.keyed and hidden and not {*hidden} & {*signature.keyed_by}:
        raise Invalid(
            f"{signature.name} has a key and takes {hidden[0]}, which is no part of that key, so "
            "two customers with the same key would share one effect. Say whose it is with "
            f"tenant=lambda {hidden[0]}: ..., or that all share it with tenant=ow.SHARED."
        )


def _checked(what: str, name: object) -> str:
    name = name.value if isinstance(name, enum.Enum) else name
    if isinstance(name, str | int | uuid.UUID) and not isinstance(name, bool):
        text = normal_text(str(name))
        if text.strip() and text.isprintable() and len(text) <= LONGEST:
            return text
    shown = shorten(repr(name), 60) if isinstance(name, str | None) else f"a {type(name).__name__}"
    raise Invalid(
        f"{what} must be a number, a UUID or 1 to {LONGEST} printable characters, not {shown}."
    )
