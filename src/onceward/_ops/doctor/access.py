"""How workers reach the ledger: as whom, how privately, and through what."""

import psycopg

from ..._core.errors import Error
from .visit import Finding, Findings, Visit

_OWN_ROLE = (
    "Give workers a role that owns nothing, is a member of no other, and has only what "
    "`onceward migrate --runtime-role ROLE` grants."
)
_VERIFY = "Add sslmode=verify-full and sslrootcert=FILE to the URL."


async def roles(visit: Visit) -> Findings:
    rows = await visit.ask("doctor_roles")
    if not rows:
        yield Finding("unseen", "There is no log yet.", "Run `onceward migrate`.")
    has_runtime = any(runtime for _, runtime, _ in rows)
    for role, runtime, powers in rows:
        if not powers:
            yield Finding("ok", f"{role} can rewrite neither the log nor the schema.")
            continue
        text = f"{role} can rewrite the log or the schema: it {powers[0]}."
        if runtime or not has_runtime:
            yield Finding("fault", text, _OWN_ROLE)
        else:
            yield Finding("warning", text, "Keep this URL from workers. None is using it now.")


async def tls(visit: Visit) -> Findings:
    connection = await visit.connection()
    used = {option.keyword: option.val for option in connection.pgconn.info}
    ((_, encrypted_at_server, local_at_server),) = await visit.ask("doctor_session")
    if connection.info.host.startswith(("/", "@")):
        yield Finding("ok", "The connection is a socket on this host, which needs no TLS.")
    elif not connection.pgconn.ssl_in_use:
        text = "The connection has no TLS, so whoever is on its path can take it over."
        yield Finding("warning", text, f"Set ssl=on at the server. {_VERIFY}")
    elif used[b"sslmode"] != b"verify-full":
        text = "The connection has TLS, but does not check the server's name."
        yield Finding("warning", text, _VERIFY)
    else:
        yield Finding("ok", "The connection has TLS, and the server's certificate is verified.")
    if await _is_pooled(visit) and not (encrypted_at_server or local_at_server):
        text = "The pooler's own connection to PostgreSQL has no TLS."
        yield Finding("warning", text, "In PgBouncer, set server_tls_sslmode=verify-full.")


async def pooler(visit: Visit) -> Findings:
    if not await _is_pooled(visit):
        yield Finding("ok", "None is seen.")
        return
    try:
        await visit.once(b"BEGIN")
        await visit.once(b"ROLLBACK")
    except (Error, psycopg.Error) as error:
        yield Finding(
            "fault",
            f"The pooler allows no transaction, which migrations and handlers need. {error}",
            "In PgBouncer, set pool_mode=transaction.",
        )
    else:
        yield Finding("ok", "There is one, and it allows transactions, which is all that it takes.")


async def _is_pooled(visit: Visit) -> bool:
    """A pooler greets its clients with a process id of its own making."""
    ((backend, _, _),) = await visit.ask("doctor_session")
    return bool(backend != (await visit.connection()).info.backend_pid)
