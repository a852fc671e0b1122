"""Makes and rotates the ledger's key in a vault."""

import asyncio
import contextlib

from ..._core.errors import Misconfigured
from ..._settings import Vault
from .transit import Transit


def create(vault: Vault) -> int:
    async def create(transit: Transit) -> int:
        if await transit.newest(vault.key):
            raise Misconfigured(
                f"There is already {vault}. To add a version, run `onceward keys rotate`."
            )
        await transit.create(vault.key, exportable=False)
        return await _newest(transit)

    with contextlib.closing(Transit(vault)) as transit:
        return asyncio.run(create(transit))


def rotate(vault: Vault) -> int:
    async def rotate(transit: Transit) -> int:
        await _newest(transit)
        await transit.rotate(vault.key)
        return await _newest(transit)

    with contextlib.closing(Transit(vault)) as transit:
        return asyncio.run(rotate(transit))


async def _newest(transit: Transit) -> int:
    if version := await transit.newest(transit.vault.key):
        return version
    raise Misconfigured(f"Cannot find {transit.vault}. To make it, run `onceward keys new`.")
