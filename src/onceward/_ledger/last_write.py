"""A write as the last statement of somebody's transaction, which can be sent with its COMMIT."""

from collections.abc import Mapping
from typing import Any, NoReturn

from .._core.records.types import Write
from .postgres import Postgres

LEFT_OUT = "2D000"  # the SQLSTATE with which the statement fails, unless the write holds

_OR_FAIL = b"SELECT onceward.refuse_commit() WHERE (%b) - 'footing' IS DISTINCT FROM '{}'"


class _Unsent(Exception):
    """Has the statement that the ledger was about to run, and its values."""


async def statement(ledger: Postgres, write: Write) -> tuple[bytes, Mapping[str, Any]]:
    async def hold_back(append: bytes, values: Mapping[str, Any]) -> NoReturn:
        raise _Unsent(append, values)

    try:
        await ledger.within(hold_back).append(write)
    except _Unsent as unsent:
        append, values = unsent.args
    return _OR_FAIL % append, values
