"""`operators`: the people who may sign in to the console."""

from enum import StrEnum
from typing import Annotated

import typer

from .. import _settings
from . import terminal
from .options import AsJson

commands = typer.Typer()
group = typer.Typer(no_args_is_help=True, help="Say who may sign in to the console.")
commands.add_typer(group, name="operators")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name that seals their decisions.")]


class Role(StrEnum):
    operator = "operator"
    viewer = "viewer"


@group.command()
def add(
    name: Name,
    role: Annotated[Role, typer.Option(help="A viewer can decide nothing.")] = Role.operator,
    as_json: AsJson = False,
) -> None:
    """Add a person and print their password, or change their role.

    It needs no database. JSON: name, role and password, which is null for a change of role.
    """
    from .._web.console import operators

    path = _settings.operator_path()
    password = operators.add(path, name, "viewer" if role is Role.viewer else "operator")
    if as_json:
        terminal.emit({"name": name, "role": role, "password": password})
    elif password is None:
        terminal.say(f"{name} now has the role {role}, and keeps their password.")
    else:
        terminal.say(f"Added {name} to {path} with the role {role}.")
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

    JSON: an array of name and role.
    """
    from .._web.console import operators

    path = _settings.operator_path()
    listed = [(one.name, one.role) for _, one in sorted(operators.load(path).items())]
    if as_json:
        terminal.emit([{"name": name, "role": role} for name, role in listed])
    elif listed:
        terminal.table(("NAME", "ROLE"), listed)
    else:
        terminal.say(f"There is nobody in {path}. Run `onceward operators add NAME`.")
