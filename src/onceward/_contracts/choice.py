"""Which contract counts for a tool, and whether it still fits."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._core.errors import Invalid
from .._core.near_misses import did_you_mean
from .._core.records.types import Json
from .files import published, shipped_contracts
from .format import ToolContract
from .hints import Hints
from .pins import pin

NONE = ToolContract()
READ = ToolContract(read_only=True)

Source = Literal["file", "server", "shipped", "hint", "none"]


class Choice(NamedTuple):
    contract: ToolContract
    source: Source
    misfit: str | None = None  # why the contract cannot be relied on, so that calls are held
    harmless: bool = False  # to repeat: it is called idempotent, or named like a read
    closed_world: bool = False  # its error cannot hide a request to somebody else


def choose(name: str, listed: Mapping[str, Json], written: Mapping[str, ToolContract]) -> Choice:
    """`listed` has the server's definitions, and `written` the user's contracts, which win.

    Next comes the contract that the tool publishes, then a shipped one, then its hints.
    """
    choice, hints = _chosen(name, listed, written), Hints.of(listed[name].get("annotations"))
    contract = choice.contract
    if "idempotent" in contract.model_fields_set:  # a stated or probed "no" outweighs a guess
        harmless = contract.idempotent
    else:
        harmless = hints.is_harmless(name)
    ours = any(contract == tools.get(name) for tools in shipped_contracts())
    return choice._replace(harmless=harmless, closed_world=ours or hints.closed_world)


def _chosen(name: str, listed: Mapping[str, Json], written: Mapping[str, ToolContract]) -> Choice:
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
    if shipped := _shipped(name, listed):
        return Choice(shipped, "shipped")
    reads = Hints.of(definition.get("annotations")).is_read
    return Choice(READ, "hint") if reads else Choice(NONE, "none")


def _shipped(name: str, listed: Mapping[str, Json]) -> ToolContract | None:
    """Nobody has asked for it, so one that does not fit is left out, and holds nothing."""
    for tools in shipped_contracts():
        if name in tools and _is_server(tools, listed):
            own = tools[name]
            if all(_is_tool(tool, tools, listed) for tool in (name, *own.hook_tools())):
                return own
    return None


def _is_server(tools: Mapping[str, ToolContract], listed: Mapping[str, Json]) -> bool:
    """Most of both lists must agree. Unrelated servers can have a simple tool or two in common."""
    agreeing = sum(_is_tool(name, tools, listed) for name in tools)
    return 2 * agreeing > max(len(tools), len(listed))


def _is_tool(name: str, tools: Mapping[str, ToolContract], listed: Mapping[str, Json]) -> bool:
    """The same schemas, and no hint that it does more than the tool which we know."""
    if name not in listed or pin(listed[name]) != tools[name].pin:
        return False
    hints = Hints.of(listed[name].get("annotations"))
    writes = hints.read_only is False or hints.destructive
    return not hints.open_world and not (writes and tools[name].read_only)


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
    return misnamed(name, own, listed)


def misnamed(name: str, own: ToolContract, listed: Mapping[str, Json]) -> str | None:
    """An argument that the contract names and its tool lacks.

    Servers ignore such an argument, so a lookup would find nothing and the write be sent again.
    """
    for setting, tool, argument in own.trusted().arguments_named(name):
        schema = listed.get(tool, {}).get("inputSchema")
        takes = schema.get("properties") if isinstance(schema, dict) else None
        if not isinstance(takes, dict) or argument in takes:
            continue
        if setting in ("key", "secret") or not schema.get("additionalProperties"):
            whose = "its arguments" if tool == name else f"the arguments of {tool}"
            hint = did_you_mean(argument, takes)
            why = f"its contract's {setting} names {argument}, which is none of {whose}"
            return f"{why} ({hint.strip()})" if hint else why
    return None
