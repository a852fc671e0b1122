"""Finds the database and the key that an app or a command is to use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .. import _settings
from .._core.errors import Misconfigured
from .._ledger import keys, schema
from .._ledger.embedded import acquire

RUNTIME_ROLE = "onceward_runtime"


@contextlib.contextmanager
def database(url: str | None, embedded: bool) -> Iterator[str]:
    """The URL to run on. The embedded database is set up as needed, and kept up meanwhile."""
    if url := url or _settings.database_url():
        yield url
        return
    if not embedded:
        raise Misconfigured(
            "No database is set. Pass database_url= or set ONCEWARD_DATABASE_URL; or, if all "
            "workers run on this one host, pass embedded=True. There is no default, since two "
            "hosts with a ledger each would both send."
        )
    with acquire(_settings.home()) as share:
        key = _settings.key_source()
        if isinstance(key, Path) and schema.is_new(share.url()) and not _settings.vault():
            # Only then: for a ledger that has lost its key, a new one would be the wrong one.
            keys.ensure(key)
        schema.migrate(share.url(), RUNTIME_ROLE, create_role=True)
        yield share.url(user=RUNTIME_ROLE)
