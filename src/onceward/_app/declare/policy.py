"""Reads what a workflow requires of its calls."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from ..._core.errors import Invalid
from ..._core.isolation.profiles import PROFILES, UNKNOWN_SAFE, Policy
from ..._core.records.identity import shorten
from .. import tool, workflow


class PolicyOptions(TypedDict, total=False):
    require: Sequence[str]
    tools: Sequence[Callable[..., Any]] | None
    on_unsafe: Literal["raise", "hold"]


def policy_of(app: object, name: str, options: PolicyOptions) -> Policy:
    if unknown := sorted(options.keys() - PolicyOptions.__optional_keys__):
        raise Invalid(f"The workflow {name} cannot have the option {unknown[0]!r}.")
    require = options.get("require", ())
    profiles = [require] if isinstance(require, str) else list(require)
    for profile in profiles:
        if not isinstance(profile, str) or profile not in PROFILES:
            known = ", ".join(PROFILES)
            raise Invalid(f"{name} requires {shorten(repr(profile))}. The profiles are: {known}.")
    if (on_unsafe := options.get("on_unsafe", "raise")) not in ("raise", "hold"):
        raise Invalid(f'on_unsafe of {name} must be "raise" or "hold", not {on_unsafe!r}.')
    listed = options.get("tools")
    if not (listed is None or isinstance(listed, list | tuple | set | frozenset)):
        raise Invalid(f"tools of {name} must be a list.")
    return Policy(
        tuple(profile for profile in PROFILES if profile in profiles and profile != UNKNOWN_SAFE),
        None if listed is None else _tools(app, name, listed),
        on_unsafe == "hold",
    )


def _tools(app: object, name: str, listed: Sequence[Callable[..., Any]]) -> dict[str, bool]:
    tools: dict[str, bool] = {}
    for item in listed:
        staged = getattr(item, "_stages", None)
        declared = staged or getattr(item, "_declared", None)
        if getattr(declared, "_app", None) is not app:
            raise Invalid(
                f"tools of {name} lists {shorten(repr(item))}, which is no tool, tool.on_commit "
                "or workflow of its app."
            )
        if isinstance(declared, tool.Declared):
            more = {declared.contract.tool: not staged}
        elif isinstance(declared, workflow.Declared) and declared.policy.tools is not None:
            more = dict(declared.policy.tools)
        else:
            raise Invalid(f"tools of {name} lists {item.__name__}, which lists no tools itself.")
        tools |= {used: direct or tools.get(used, False) for used, direct in more.items()}
    return tools
