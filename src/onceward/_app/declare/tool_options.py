"""Reads a tool's options: into its contract, and into what they mean for each call."""

import string
from collections.abc import Callable
from typing import Any

from ..._core.effect.contract import Contract, seconds
from ..._core.errors import Invalid
from ..._core.records.identity import (
    LONGEST_ID,
    Request,
    canonical,
    checked_name,
    normal_text,
    plain,
    shorten,
)
from ..._core.safety import secrets
from ..tenants import Tenancy
from .limit_options import limits_of
from .signature import Bound, Fit, Signature, is_async


def contract_of(function: Callable[..., Any], options: Any, allowed: Any) -> Contract:
    name = checked_name("a tool", options.get("name", getattr(function, "__name__", None)))
    if unknown := sorted(options.keys() - allowed.__optional_keys__):
        known = ", ".join(sorted(allowed.__optional_keys__))
        raise Invalid(f"{name} cannot have the option {unknown[0]!r}. Its options are: {known}.")
    terms: dict[str, Any] = {}
    for option in ("timeout", "wait", "dedupes_for", "settles_in", "expires_in"):
        if options.get(option) is not None:
            terms[option] = seconds(f"{option} of {name}", options[option])
    for option in ("idempotent", "read_only", "visible"):
        terms[option] = options.get(option, False)
        if not isinstance(terms[option], bool):
            raise Invalid(f"{option} of {name} must be True or False, not {terms[option]!r}.")
    if "pause_after" in options:
        terms["pause_after"] = count = options["pause_after"]
        if count is not None and (type(count) is not int or count < 1):
            raise Invalid(
                f"pause_after of {name} must be a whole number from 1, or None for never, "
                f"not {shorten(repr(count))}."
            )
    if (group := options.get("commutes")) is not None:
        terms["commutes"] = checked_name(f"the group that {name} commutes in", group)
    if (resource := options.get("resource")) is not None:
        if not (callable(resource) or (isinstance(resource, str) and resource)):
            raise Invalid(f"resource of {name} must be text or a function, not {resource!r}.")
        terms["resource"] = resource if isinstance(resource, str) else "by a function"
    if (approval := options.get("approval", False)) is not False:
        if not (approval is True or callable(approval)):
            raise Invalid(f"approval of {name} must be True, False or a function.")
        terms["approval"] = "always" if approval is True else "by rule"
    return Contract(name, limits=limits_of(name, options), **terms).checked()


class CallTerms:
    """Works out a call's tenant and resource, and whether it needs approval."""

    def __init__(self, signature: Signature, options: Any) -> None:
        self._name = signature.name
        self._resource = self._rule("resource", options, signature)
        self._approval = self._rule("approval", options, signature)
        resource = options.get("resource")
        self._template = self._parse(resource, signature) if isinstance(resource, str) else []
        named = self._resource.takes if self._resource else [f for _, f in self._template if f]
        signature.require_open(f"the resource of {self._name}", self._resource or named)
        self._secret = signature.secret
        is_effect = not options.get("read_only")
        self._tenancy = Tenancy(signature, options.get("tenant"), is_effect)
        self._fixed = (*signature.keyed_by, *named, *self._tenancy.takes)

    def _rule(self, option: str, options: Any, signature: Signature) -> Fit | None:
        if not callable(function := options.get(option)):
            return None
        if is_async(function):
            raise Invalid(f"{option} of {self._name} must be a plain function.")
        return Fit(f"The {option} of {self._name}", function, signature)

    def _parse(self, template: str, signature: Signature) -> list[tuple[str, str | None]]:
        try:
            pieces = list(string.Formatter().parse(template))
        except ValueError as error:
            raise Invalid(f"resource={template!r} of {self._name} is malformed: {error}.") from None
        stored = [name for name in signature.names if name not in signature.omitted]
        for _, field, spec, conversion in pieces:
            if field is not None and (field not in stored or spec or conversion):
                raise Invalid(
                    f"resource={template!r} of {self._name} may name only its stored arguments "
                    f"({', '.join(stored) or 'none'}), each as it is. For more, give a function."
                )
        return [(text, field) for text, field, _, _ in pieces]

    def request(self, contract: Contract, bound: Bound) -> Request:
        resource = self._resource_of(bound) if contract.resource else None
        approval = None
        if contract.approval == "always":
            approval = "its tool always needs one"
        elif self._approval and self._approval.call(bound.values) is not False:
            approval = "its tool's rule asks for one"  # also where the rule forgot to answer
        if (tenant := self._tenancy.of(bound.values)) and self._secret:
            found = secrets.in_args(bound.stored, self._secret)
            found.require_outside(f"the tenant of {self._name}", tenant)
        terms = resource, approval, self._fixed, tenant, bound.former_keys
        return Request(contract, bound.key, bound.stored, bound.defaulted, *terms)

    def _resource_of(self, bound: Bound) -> str:
        if self._resource:
            name = self._resource.call(bound.values)
            found = secrets.in_args(bound.stored, self._secret)
            found.require_outside(f"the resource of {self._name}", str(name))
        else:
            # As in a key, 7 and "7" are the same.
            values = ((text, plain(bound.stored[f]) if f else "") for text, f in self._template)
            name = "".join(t + (v if isinstance(v, str) else canonical(v)) for t, v in values)
        if not (isinstance(name, str) and name and shorten(name, LONGEST_ID) == name):
            raise Invalid(
                f"The resource of {self._name} must be text of 1 to {LONGEST_ID} characters with "
                f"no NUL, not {shorten(repr(name), 60)}."
            )
        return normal_text(name)
