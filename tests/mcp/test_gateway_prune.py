"""A gateway on a ledger whose finished writes have been pruned."""

import pytest
from support import gateways
from support.gateways import NEW, Journal, Person
from support.pruning import prune as prune

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")

KEY = {"onceward/key": "k"}
LONG = "a label that is too long to be kept in a remainder"


async def test_a_pruned_write_is_replayed_and_never_sent_without_its_arguments(prune, tmp_path):
    journal = Journal(tmp_path)
    gateway = gateways.over_stdio("--", *gateways.fixture("gateway_server"), env=journal.env)

    async with Person("ann", NEW).client(gateway) as client:
        await client.call_tool("work", {"label": "keyed"}, meta=KEY)
        first = await client.call_tool("work", {"label": LONG})
    await prune()
    assert len(prune.pruned()) == 2

    async with Person("ann", NEW).client(gateway) as client:
        plain = await client.call_tool("work", {"label": LONG})
        keyed = await client.call_tool("work", {"label": "keyed"}, meta=KEY)
        again = await client.call_tool(
            "onceward_repeat", {"effect_id": first.meta["onceward/effect"]}
        )
        await client.call_tool("work", {"label": "new"})

    worked = [line for line in journal.path.read_text().splitlines() if line.startswith("worked")]
    assert worked == ["worked keyed", f"worked {LONG}", "worked new"]
    assert plain.meta["onceward/state"] == "repeat" and keyed.meta["onceward/replay"]
    assert "cannot repeat" in plain.content[-1].text
    assert again.is_error and "was pruned" in again.content[0].text
    assert "may have happened" in again.content[0].text
