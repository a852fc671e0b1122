"""A remote function's arguments: JSON values by name, and what the agent has made of them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from .._app.declare import business_keys
from .._app.declare.signature import Bound, Signature
from .._app.tenants import SHARED, TenantSpec
from .._app.values.codec import Codec
from .._core.errors import Invalid
from .._core.messaging.wire import MAX_VALUE
from .._core.records import notes
from .._core.records.defaults import OPTIONAL, Defaults
from .._core.records.identity import checked_name, plain
from .._core.records.types import Json
from .._core.safety import secrets
from .shapes import Keyed


class Given(NamedTuple):
    """The one parameter of each function that stands in for an agent's."""

    args: dict[str, Json]
    key: list[Json] | None = None
    owner: Json = None
    resource: Json = None
    approval: bool | None = None
    defaulted: Sequence[str] = ()
    former_keys: Sequence[str] = ()


def takes_given(given: Given) -> Any: ...


class Arguments(Signature):
    """With `has_notes`, the agent gives and takes them in the library's stored form."""

    def __init__(
        self, what: str, name: str, secret: list[str], has_notes: bool, keyed: bool = False
    ) -> None:
        super().__init__(checked_name(what, name), takes_given, None, (), MAX_VALUE)
        self.keyed, self._has_notes = keyed, has_notes
        self.secret = tuple(dict.fromkeys(map(secrets.path, secret)))
        self._whole = Codec(f"The arguments of {name}", Any, MAX_VALUE, False, self.secret)
        self._each = Codec(f"An argument of {name}", Any, MAX_VALUE)

    def require_open(self, what: str, maker: object) -> None:
        """The values that the agent's functions give are checked instead."""

    def open_codecs(self) -> dict[str, Codec]:
        return {}

    def corrected(self, name: str, value: Any) -> Json:
        return self._each.store(value)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        (given,) = args
        if isinstance(given, datetime):  # that of a schedule
            given = Given({"time": given.isoformat()})
        stored, defaulted = self._as_given(given) if self._has_notes else self._from_json(given)
        self._whole.limit(stored)
        if given.key is None and not self.keyed:
            return Bound({"given": given}, stored, defaulted, None)
        key, former = business_keys.forms(self.name, given.key or (), given.key or [])
        former = (*former, *given.former_keys)
        found = secrets.in_args(stored, self.secret)
        for spelling in (key, *former):
            found.require_outside(f"the key of {self.name}", spelling)
        return Bound({"given": given}, stored, defaulted, key, former)

    def _from_json(self, given: Given) -> tuple[dict[str, Json], Sequence[str]]:
        stored = {name: self._each.store(value) for name, value in given.args.items()}
        names = [name for name in given.defaulted if name in stored and name.isidentifier()]
        return stored, (*names, *(OPTIONAL + name for name in names))

    def _as_given(self, given: Given) -> tuple[dict[str, Json], Sequence[str]]:
        """No object is ever made of them here. But whatever compares or shows them reads notes."""
        try:
            Defaults(given.defaulted).normal(given.args)
            for value in given.args.values():
                notes.with_data(value)
                for note in notes.split(value)[1].values():
                    notes.kind_of(note)
        except Exception:
            raise Invalid(f"The arguments of {self.name} have malformed notes.") from None
        return given.args, tuple(given.defaulted)

    def values(self, stored: dict[str, Json], given: dict[str, Any] | None) -> dict[str, Any]:
        if self._has_notes:
            return {"given": Given(stored)}
        return {"given": Given({name: plain(value) for name, value in stored.items()})}

    def require_declared_key(self, key: list[Json] | None) -> None:
        if (key is not None) != self.keyed:
            lacks = "needs a key" if self.keyed else "is declared with no key"
            raise Invalid(f"{self.name} {lacks}. Nothing was sent.")


def tenant_of(declared: Keyed) -> TenantSpec:
    if declared.tenant == "own":
        return lambda given: given.owner
    return SHARED if declared.tenant else None
