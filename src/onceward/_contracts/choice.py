"""Which contract counts for a tool, and whether it still fits."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._core.errors import Invalid
from .._core.records import Json
from .files import published
from .format import ToolContract
from .pins import pin

NONE = ToolContract()
READ = ToolContract(read_only=True)


class Choice(NamedTuple):
    contract: ToolContract
    source: Literal["file", "server", "hint", "none"]
    misfit: str | None = None  # why the contract cannot be relied on, so that calls are held


def choose(name: str, listed: Mapping[str, Json], written: Mapping[str, ToolContract]) -> Choice:
    """`listed` has the server's definitions, and `written` the user's contracts, which win."""
    definition = listed[name]
    if name in written:
        return Choice(
            written[name].trusted(), "file", _misfit(name, written[name], listed, written)
        )
    try:
        own = published(definition)
    except Invalid as error:
        return Choice(NONE, "server", str(error).removesuffix("."))
    if own:
        return Choice(own.trusted(), "server", _misfit(name, own, listed, written))
    hints = given if isinstance(given := definition.get("annotations"), dict) else {}
    reads = hints.get("readOnlyHint") is True and hints.get("destructiveHint") is not True
    return Choice(READ, "hint") if reads else Choice(NONE, "none")


def _misfit(
    name: str, own: ToolContract, listed: Mapping[str, Json], written: Mapping[str, ToolContract]
) -> str | None:
    for tool in (name, *sorted(own.trusted().hook_tools() - {name})):
        if tool not in listed:
            return f"its contract calls {tool}, which the server does not have"
        contract, now = own if tool == name else written.get(tool), pin(listed[tool])
        if contract and contract.pin != now and (contract.pin or tool in written):
            what = f"the schema of {tool} has changed since its contract was written"
            what = what if contract.pin else f"the contract of {tool} has no pin"
            return f'{what}. If the contract holds for the tool as it is now, set "pin": "{now}"'
    schema = listed[name].get("inputSchema")
    takes = schema.get("properties") if isinstance(schema, dict) else None
    for option, names in (("key", own.key), ("secret", own.secret)):
        if isinstance(takes, dict) and (strange := [arg for arg in names if arg not in takes]):
            return f"its contract's {option} names {strange[0]}, which is none of its arguments"
    return None
