"""`explain`: what a workflow is safe from, before it has ever run."""

from dataclasses import asdict
from typing import Annotated

import typer

from .._app.workflow import Declared
from .._core.dedup import retry_report as retries
from .._core.isolation.guarantees import (
    BY_HOLDING,
    EXCLUDED,
    LIMITS,
    NOT_EXCLUDED,
    Breach,
    Guarantees,
    derive,
)
from .._core.isolation.profiles import ANOMALIES, UNKNOWN_SAFE, Policy
from . import target, terminal
from .options import AsJson
from .terminal import prose, say

commands = typer.Typer()

_STYLES = {EXCLUDED: "green", BY_HOLDING: "yellow", NOT_EXCLUDED: "red"}


@commands.command()
def explain(
    workflow: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:WORKFLOW", help="Such as shop:book or path/to/shop.py:book."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Say which of the anomalies A1 to A8 a workflow is safe from, and why.

    Needs no database. Exits with 1 if the workflow does not get what it requires, or lists a tool
    for a use that will raise Unsafe.

    JSON: workflow, require, on_unsafe and lists_tools, as declared; sound; anomalies (for A1 to A8:
    verdict, required, causes, basis, rests_on); unsafe (the uses that raise Unsafe); approvals (the
    tools that need one); limits; and tools (the five properties of each).
    """
    declared = target.workflow(workflow)
    policy = declared.policy
    found = derive(policy, declared.tools(), _agents_tools(declared))
    profiles = list(dict.fromkeys((UNKNOWN_SAFE, *policy.require)))
    if as_json:
        about = {
            "workflow": declared.name,
            "require": profiles,
            "on_unsafe": "hold" if policy.asks_a_person else "raise",
            "lists_tools": policy.tools is not None,
            "sound": found.sound,
        }
        terminal.emit(about | asdict(found))
    else:
        _print_verdicts(declared.name, profiles, policy, found)
        _print_faults(found)
        _print_grounds(found)
        _print_tools(found)
        say()
        prose(_conclusion(declared.name, found))
    if not found.sound:
        raise typer.Exit(1)


def _agents_tools(declared: Declared) -> dict[str, retries.Exposure]:
    """Those that an adapter has a contract for. Only a model calls them."""
    from ..integrations._agents.declared import Foreign

    return {
        name: retries.at_least(tool.signature.keyed)
        for name, tool in declared._app._tools.items()
        if isinstance(tool, Foreign)
    }


def _print_verdicts(name: str, profiles: list[str], policy: Policy, found: Guarantees) -> None:
    prose(f"{name} requires {', '.join(profiles)}.")
    if policy.tools is None:
        prose("It lists no tools, so every tool of its app is judged.")
    if policy.asks_a_person:
        prose("A call that would break one of these profiles waits for a person's approval.")
    say()
    rows: list[list[terminal.Span]] = [
        [
            name + "*" * guarantee.required,
            ANOMALIES[name],
            (guarantee.verdict, _STYLES[guarantee.verdict]),
            guarantee.basis or "-",
        ]
        for name, guarantee in found.anomalies.items()
    ]
    terminal.table(["", "Anomaly", "Verdict", "Basis"], rows)
    say(("* forbidden by a profile that it requires", "dim"))


def _print_faults(found: Guarantees) -> None:
    unsafe = [(_use(use), f"Breaks {use.profile}: {use.why}.") for use in found.unsafe]
    _section("Calls that raise Unsafe", unsafe)
    for verdict, title in ((NOT_EXCLUDED, "Not excluded"), (BY_HOLDING, "May need a person")):
        tools: dict[tuple[str, str, str], list[str]] = {}
        for name, guarantee in found.anomalies.items():
            for cause in guarantee.causes:
                if cause.verdict == verdict:
                    tools.setdefault((name, cause.why, cause.missing), []).append(cause.tool)
        lines = []
        for (name, why, missing), at_fault in tools.items():
            lines += [(name, f"{', '.join(at_fault)}: {why}."), ("", f"Missing: {missing}.")]
        _section(title, lines)
    _section("Needs approval", list(found.approvals.items()))
    limits = [
        (name, f"{LIMITS[name]}: {', '.join(tools)}.") for name, tools in found.limits.items()
    ]
    _section("Limits that apply", limits)


def _print_grounds(found: Guarantees) -> None:
    """Each property once, with all the tools of which it must be true."""
    for basis in ("assumed", "established"):
        uses: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for name, guarantee in found.anomalies.items():
            for ground in guarantee.rests_on:
                if ground.basis == basis:
                    uses.setdefault((ground.name, ground.meaning), []).append((ground.tool, name))
        lines = []
        for (term, meaning), pairs in uses.items():
            tools, names = (", ".join(dict.fromkeys(column)) for column in zip(*pairs, strict=True))
            lines += [(term, f"{tools} ({names})"), ("", f"{meaning[0].upper()}{meaning[1:]}.")]
        _section(f"The verdicts rest on what is {basis}", lines)


def _print_tools(found: Guarantees) -> None:
    for traits in found.tools:
        properties = asdict(traits)
        _section(f"Tool {properties.pop('tool')}", list(properties.items()))


def _conclusion(name: str, found: Guarantees) -> str:
    unmet = [n for n, g in found.anomalies.items() if g.required and g.verdict == NOT_EXCLUDED]
    unusable = [_use(use) for use in found.unsafe if use.listed]
    faults = []
    if unmet:
        faults.append(f"{name} does not get what it requires: {', '.join(unmet)} can occur.")
    if unusable:
        faults.append(f"{name} lists what it cannot use: {', '.join(unusable)}.")
    return " ".join(faults) or f"{name} gets what it requires."


def _use(use: Breach) -> str:
    return f"{use.tool}.on_commit" if use.staged else use.tool


def _section(title: str, lines: list[tuple[str, str]]) -> None:
    if not lines:
        return
    say()
    say((title, "bold"))
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        prose(text, f"  {label:{width}}  ")
