"""Whose effect a call of a framework's tool is.

A run that began under a tenant and is resumed with none raises `Misconfigured` at its next new
write. Where a conversation is a workflow, another tenant's writes under its id are turned back.
"""

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..._app import tenants
from ..._app.declare.signature import is_async
from ..._core.effect.no_result import of_error
from ..._core.errors import Error, Invalid, Misconfigured
from ..._core.records.identity import shorten

_OF_THE_RUN = {"runtime", "config", "ctx"}  # what a framework has at any point of a run


class Context(NamedTuple):
    """What the framework has for a call, besides the model's arguments."""

    values: Mapping[str, Any] = {}  # by the names under which a `tenant` can take them
    taken: Collection[str] = ()  # the tool's own parameters that are given any of that


class Tenancy:
    """Reads the option `tenant` of a contract. Its tool's parameters are known only at a call."""

    def __init__(self, tool: str, option: Any, keyed: bool) -> None:
        self._tool, self._option, self._keyed = tool, option, keyed
        self.takes: list[str] = []
        if isinstance(option, str):
            self.takes = [option]
        elif option is None or option is tenants.SHARED or option is tenants.tenant:
            pass
        elif callable(option) and not is_async(option):
            self.takes = list(inspect.signature(option).parameters)
        else:
            raise Invalid(
                f"The tenant of {tool} must be an argument's name, a plain function, "
                f"onceward.tenant or onceward.SHARED, not {shorten(repr(option))}."
            )

    @property
    def is_of_the_run(self) -> bool:
        """Whether it is a function that needs nothing of a call."""
        is_own = callable(self._option) and self._option is not tenants.tenant
        return is_own and _OF_THE_RUN.issuperset(self.takes)

    def require_fit(self, parameters: Collection[str], context: Context) -> None:
        known = list(dict.fromkeys((*parameters, *context.values)))
        if strange := [name for name in self.takes if name not in known]:
            raise Invalid(
                f"The tenant of {self._tool} takes {strange[0]!r}, which its call does not have. "
                f"It can take: {', '.join(known)}."
            )
        if self._option is None and self._keyed and (name := next(iter(context.taken), None)):
            raise Invalid(
                f"{self._tool} has a key and takes {name}, which is no part of that key, so two "
                "customers with the same key would share one effect. Say in its contract whose it "
                f'is, with "tenant": lambda {name}: ..., or that all share it, with "tenant": '
                "ow.SHARED. Nothing was sent."
            )

    @contextlib.contextmanager
    def of(self, args: Mapping[str, Any], context: Context) -> Iterator[None]:
        """Makes that call's tenant the enclosing one."""
        option = self._option
        if option is tenants.tenant and tenants.ambient.get() is None:
            raise Invalid(
                f"{self._tool} needs a tenant. Run its agent inside `with ow.tenant(name):`."
            )
        if option is None or option is tenants.tenant:
            yield
        elif option is tenants.SHARED:
            token = tenants.ambient.set(None)
            try:
                yield
            finally:
                tenants.ambient.reset(token)
        else:
            # A model can send an argument that its tool lacks, and must not name a tenant so.
            values = {name: context.values.get(name, args.get(name)) for name in self.takes}
            with tenants.tenant(values[option] if isinstance(option, str) else self._ask(values)):
                yield

    def _ask(self, values: Mapping[str, Any]) -> Any:
        try:
            return self._option(**values)
        except Error:
            raise
        except Exception as error:
            raise Misconfigured(
                f"{self._tool} was not sent: its tenant function raised {of_error(error).note}. "
                "If that reads the run's context, give each run one, and each resume too."
            ) from error


def owner_of(tenancies: Iterable[Tenancy], context: Context) -> str:
    """The tenant of a whole run: the enclosing one, or else the one that a contract can tell."""
    if enclosing := tenants.ambient.get():
        return enclosing
    tenancy = next((one for one in tenancies if one.is_of_the_run), None)
    if tenancy and context.values.keys() >= {*tenancy.takes}:
        # Agents share contracts, so it may be for another one's context. Its own tool still raises.
        with contextlib.suppress(Exception), tenancy.of({}, context):
            return tenants.ambient.get() or ""
    return ""
