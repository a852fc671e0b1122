"""Looks for what would make a ledger unsafe or stuck, and changes nothing."""

import psycopg

from ..._core.errors import Error
from . import access, brakes, contents, durability, listings, vacuum, witness
from .visit import Finding, Visit, refusal

CHECKS = {
    "durability": durability.settings,
    "replication": durability.replication,
    "slots": durability.slots,
    "vacuum": vacuum.vacuum,
    "roles": access.roles,
    "tls": access.tls,
    "pooler": access.pooler,
    "schema": contents.version,
    "keys": contents.keys,
    "code": contents.code,
    "witness": witness.witness,
    "brakes": brakes.brakes,
    "listings": listings.listings,
}

_CONNECT = "Check the URL, and that it names a primary that is up and admits this role."
_UNREADABLE = (
    psycopg.errors.InsufficientPrivilege,
    psycopg.errors.UndefinedTable,
    psycopg.errors.UndefinedColumn,
    psycopg.errors.UndefinedFunction,
    psycopg.errors.InvalidSchemaName,
)


async def examine(url: str) -> list[tuple[str, Finding]]:
    """Each finding, after the name of its check."""
    try:
        visit = Visit(url)
        await visit.ask("server")
    except Error as error:
        return [("connection", refusal(error, _CONNECT))]
    found = []
    try:
        for name, check in CHECKS.items():
            try:
                async for finding in check(visit):
                    found.append((name, finding))
            except _UNREADABLE as error:
                text = f"It could not be checked: {error.diag.message_primary}."
                fix = "Run `onceward migrate --runtime-role ROLE`, and ask again as that role."
                found.append((name, Finding("unseen", text, fix)))
            except (Error, psycopg.Error) as error:
                found.append((name, refusal(error, "Mend that, and ask again.")))
    finally:
        await visit.close()
    return found
