"""`migrate` and `keys`: what a ledger needs before its first worker starts."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from .. import _settings
from .._core.errors import Invalid
from . import ledger, terminal
from .options import AsJson, DatabaseUrl

commands = typer.Typer()
keys = typer.Typer(no_args_is_help=True, help="Make or rotate the key that seals the ledger.")
commands.add_typer(keys, name="keys")

Printed = Annotated[
    bool,
    typer.Option("--print", help="Write nothing. Print the key, to be stored as a secret."),
]


@commands.command()
def migrate(
    runtime_role: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="An existing role, to be granted what workers need."),
    ] = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Create or upgrade the schema. Run it as the database's owner.

    It applies all missing migrations or none, and can run while workers do. Later migrations keep
    the grants of --runtime-role up to date.
    """
    from .._ledger import embedded, schema

    with ledger.plain_errors(), contextlib.ExitStack() as stack:
        if not (url := ledger.chosen(database_url)):
            url = stack.enter_context(embedded.acquire(_settings.home())).url()
        applied, version = schema.migrate(url, runtime_role), schema.installed(url)
    if as_json:
        terminal.emit({"version": version, "applied": applied, "runtime_role": runtime_role})
        return
    terminal.say(f"The schema is {'now' if applied else 'already'} at version {version}.")
    if runtime_role:
        terminal.say(f"Workers can run as the role {runtime_role}.")


@keys.command()
def new(printed: Printed = False, as_json: AsJson = False) -> None:
    """Make the key, as a file or in the vault. An existing one is never replaced.

    It needs no database, and shows the secret only with --print, which gives one line for
    $ONCEWARD_KEY or a mounted key file. With $ONCEWARD_VAULT_KEY it makes that transit key.
    """
    from .._ledger import keys as ledger_keys
    from .._ledger.keys import vault

    if printed:
        advice = "Store it as a secret, and back it up: without it nothing can be verified."
        return _print(*ledger_keys.extended({}), advice, as_json)
    if chosen := _settings.vault():
        advice = "Back the vault up: without this key nothing can be verified."
        return _report_vault(chosen, vault.create(chosen), advice, as_json)
    ledger_keys.create(_file("For another ledger's key, run `onceward keys new --print`."))
    advice = "Back it up, and copy it to every other host: without it nothing can be verified."
    _report(1, advice, as_json)


@keys.command()
def rotate(printed: Printed = False, as_json: AsJson = False) -> None:
    """Add a key that seals from now on. Older seals still verify."""
    from .._ledger import keys as ledger_keys
    from .._ledger.keys import vault

    if printed:
        advice = (
            "Store it in place of the old one. Workers pick up a mounted file by themselves, and "
            "ONCEWARD_KEY when they are restarted. Until then they hold whatever it seals."
        )
        return _print(
            *ledger_keys.extended(ledger_keys.load(_settings.key_source())), advice, as_json
        )
    if chosen := _settings.vault():
        advice = "All workers seal with it from their next write."
        return _report_vault(chosen, vault.rotate(chosen), advice, as_json)
    version = ledger_keys.rotate(_file("Set it to what `onceward keys rotate --print` gives."))
    advice = (
        "Workers on this host pick it up by themselves. Other hosts need the new file now: until "
        "they have it, they hold whatever it seals."
    )
    _report(version, advice, as_json)


def _file(otherwise: str) -> Path:
    if not isinstance(source := _settings.key_source(), Path):
        raise Invalid(f"The key is in {source}, which this command cannot change. {otherwise}")
    return source


def _print(version: int, key: str, advice: str, as_json: bool) -> None:
    if _settings.vault():
        raise Invalid("ONCEWARD_VAULT_KEY is set, and a vault's key cannot be printed.")
    if as_json:
        terminal.emit({"key": key, "version": version})
    else:
        typer.echo(key)
    terminal.note(advice)


def _report_vault(vault: _settings.Vault, version: int, advice: str, as_json: bool) -> None:
    if as_json:
        key = f"{vault.mount}/{vault.key}"
        terminal.emit({"vault": vault.address, "key": key, "version": version})
        terminal.note(advice)
    else:
        terminal.say(f"Made version {version} of {vault}")
        terminal.prose(advice)


def _report(version: int, advice: str, as_json: bool) -> None:
    path = _settings.key_path()
    if as_json:
        terminal.emit({"path": str(path), "version": version})
        terminal.note(advice)
    else:
        terminal.say(f"Wrote key version {version} to {path}")
        terminal.prose(advice)
