"""`operators`: the people who may sign in to the console."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from .. import _settings
from . import terminal
from .options import AsJson

if TYPE_CHECKING:
    from .._web.console.operators import Operator

commands = typer.Typer()
group = typer.Typer(no_args_is_help=True, help="Say who may sign in to the console.")
commands.add_typer(group, name="operators")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name that seals their decisions.")]


class Role(StrEnum):
    operator = "operator"
    viewer = "viewer"


@group.command()
def add(
    context: typer.Context,
    name: Name,
    role: Annotated[Role, typer.Option(help="A viewer can decide nothing.")] = Role.operator,
    app: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this app's work. Repeatable.")
    ] = None,
    tenant: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this tenant's work. Repeatable.")
    ] = None,
    unlimited: Annotated[bool, typer.Option("--unlimited", help="Lift their limits.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a person and print their password, or change their role or limits.

    --app and --tenant together replace the limits that a person has, and leave their role unless
    --role is given. Limits hold in the console alone: whoever has the ledger's key can do anything
    by the other commands.

    It needs no database. JSON: name, role, apps, tenants and password, which is null for a change.
    """
    from .._ops.boundary import Limits
    from .._web.console import operators

    limits = Limits(tuple(app or ()), tuple(tenant or ()))
    if limits and unlimited:
        raise typer.BadParameter("--unlimited goes with neither --app nor --tenant.")
    path, changes_limits = _settings.operator_path(), bool(limits or unlimited)
    source = context.get_parameter_source("role")
    keeps_role = changes_limits and source is not None and source.name == "DEFAULT"
    password = operators.add(
        path,
        name,
        None if keeps_role else "viewer" if role is Role.viewer else "operator",
        limits if changes_limits else None,
    )
    added = operators.load(path)[name.lower()]
    if as_json:
        terminal.emit({**_document(added), "password": password})
        return
    if password is None:
        terminal.say(f"{name} now has the role {added.role}, and keeps their password.")
    else:
        terminal.say(f"Added {name} to {path} with the role {added.role}.")
    if added.limits or unlimited:
        terminal.say(f"Limits: {added.limits or 'none'}.")
    if password:
        terminal.say("Password, shown only this once: ", (password, "bold"))


@group.command()
def remove(name: Name) -> None:
    """Remove a person, which also ends their sessions."""
    from .._web.console import operators

    operators.remove(_settings.operator_path(), name)
    terminal.say(f"Removed {name}.")


@group.command("list")
def list_(as_json: AsJson = False) -> None:
    """List who may sign in.

    JSON: an array of name, role, apps and tenants.
    """
    from .._web.console import operators

    path = _settings.operator_path()
    listed = [one for _, one in sorted(operators.load(path).items())]
    if as_json:
        terminal.emit([_document(one) for one in listed])
    elif listed:
        rows = [(one.name, one.role, str(one.limits)) for one in listed]
        terminal.table(("NAME", "ROLE", "LIMITS"), rows)
    else:
        terminal.say(f"There is nobody in {path}. Run `onceward operators add NAME`.")


def _document(one: "Operator") -> dict[str, object]:
    return {"name": one.name, "role": one.role, "apps": [*one.apps], "tenants": [*one.tenants]}
