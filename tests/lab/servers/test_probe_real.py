"""The probe against localstripe, the kit, and the official servers with their shipped contracts."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys

import pytest
from support import official
from support.paths import TESTS
from support.probing import probe, save  # noqa: F401
from support.services import GOOD_CARD, STRIPE_KEY, localstripe

# ruff: noqa: F811


def documented(number):
    """One of the plans in the manual."""
    page = (TESTS.parent / "docs" / "probe.md").read_text()
    return re.findall(r"```json\n(.*?)```", page, re.S)[number]


async def test_localstripe_ignores_the_key_but_its_lookup_and_refund_work(
    probe, tmp_path, monkeypatch
):
    monkeypatch.setenv("STRIPE_KEY", STRIPE_KEY)
    plan, marked = tmp_path / "stripe.json", tmp_path / "marked.json"
    async with localstripe() as stripe:
        plan.write_text(documented(1).replace("cus_123", await stripe.customer(GOOD_CARD)))
        ran = await asyncio.to_thread(
            probe,
            plan,
            *("--http", f"http://127.0.0.1:{stripe.port}", "--mark", marked),
            *("--header", "Authorization: Bearer ${STRIPE_KEY}"),
        )
        ids = [charge["metadata"]["effect"] for charge in await stripe.records("charges")]

    assert (ran.status, ran.having("refuted")) == (1, {"charge dedupes_for"})
    assert len(ids) - len(set(ids)) == 1
    assert ran.having("established") == {
        f"charge {name}" for name in ("observation", "lookup", "undo", "undo.recovered")
    }
    assert json.loads(marked.read_text())["tools"]["charge"]["probed"] == {
        "dedupes_for": "refuted",
        "lookup": "established",
        "undo": "established",
    }


async def test_a_second_refund_that_the_observation_cannot_see_is_not_called_harmless(probe):
    async with localstripe() as stripe:
        plan = json.loads(documented(1).replace("cus_123", await stripe.customer(GOOD_CARD)))
        plan["tools"]["charge"] = {"undo": plan["tools"]["charge"]["undo"] | {"idempotent": True}}
        ran = await asyncio.to_thread(
            probe,
            plan.pop("probes"),
            *("--http", f"http://127.0.0.1:{stripe.port}"),
            *("--header", f"Authorization: Bearer {STRIPE_KEY}"),
            **plan,
        )
        refunded = [charge["amount_refunded"] for charge in await stripe.records("charges")]

    assert max(refunded) == 1800 and ran.having("not tested") == {"charge undo.idempotent"}


def counted(value):
    return {"tool": "count", "value": value}


KIT = {
    "add_note": {"arguments": {"text": "{marker}"}, "observe": counted("reply.json.notes")},
    "hold_seat": {
        "arguments": {"seat": "{marker}"},
        "observe": counted("sum([reply.json.held, reply.json.sold])"),
        "confirmed": counted("reply.json.sold"),
    },
}
ON_A_SOCKET = """
import sys, uvicorn
from support.kit_server import build
served = build(sys.argv[1], sys.argv[2])
app = served.streamable_http_app() if sys.argv[1] == "mcp" else served
uvicorn.run(app, fd=int(sys.argv[3]), log_level="warning")
"""


@contextlib.contextmanager
def kit_served(protocol, database):
    # The socket listens before the server starts, so the first request simply waits for it.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-c", ON_A_SOCKET, protocol, database, str(listener.fileno())]
        server = subprocess.Popen(command, cwd=TESTS, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("way", ["stdio", "--http", pytest.param("--mcp", marks=pytest.mark.slow)])
def test_the_kits_contract_is_established(probe, cluster, empty_database, monkeypatch, way):
    database = cluster.url(database=empty_database)
    if way == "stdio":
        monkeypatch.chdir(TESTS)
        ran = probe(KIT, "--", sys.executable, "-m", "support.kit_server", "mcp", database)
    else:
        with kit_served(way.strip("-"), database) as url:
            ran = probe(KIT, way, url + "/mcp" * (way == "--mcp"))

    assert ran.status == 0 and ran.having("not tested") == {"count read_only"}
    assert ran.having("established") >= {
        *(f"add_note {name}" for name in ("dedupes_for", "lookup", "void", "undo")),
        *(f"hold_seat {name}" for name in ("dedupes_for", "lookup", "void", "confirm", "cancel")),
    }


def test_the_shipped_contract_of_the_filesystem_server_holds(probe, tmp_path):
    (folder := tmp_path / "sandbox").mkdir()
    file = {"path": f"{folder}/{{marker}}.txt"}
    written = {"tool": "write_file", "arguments": file | {"content": "old"}}
    text = {"tool": "read_text_file", "arguments": file, "value": "reply.text"}
    listing = {"tool": "list_directory", "arguments": {"path": str(folder)}}
    entries = "length(reply.text)"
    plan = {
        "write_file": {
            "setup": [written],
            "arguments": file | {"content": "new {marker}"},
            "second": {"content": "newer"},
            "observe": text,
        },
        "edit_file": {
            "setup": [written],
            "arguments": file | {"edits": [{"oldText": "old", "newText": "old and new"}]},
            "observe": text,
        },
        "create_directory": {
            "arguments": {"path": f"{folder}/{{marker}}"},
            "observe": listing | {"value": entries},
        },
        "move_file": {
            "setup": [written],
            "arguments": {"source": file["path"], "destination": file["path"] + ".1"},
            "second": {"source": file["path"] + ".1", "destination": file["path"] + ".22"},
            "observe": listing | {"value": entries},
        },
        **{
            name: {"arguments": arguments, "beside": "write_file"}
            for names, arguments in [
                ("read_file read_media_file get_file_info", file),
                ("list_directory list_directory_with_sizes directory_tree", listing["arguments"]),
                ("read_multiple_files", {"paths": [file["path"]]}),
                ("search_files", listing["arguments"] | {"pattern": "*.txt"}),
                ("list_allowed_directories", {}),
            ]
            for name in names.split()
        },
        "read_text_file": {"arguments": file, "beside": "move_file"},
    }

    ran = probe(plan, "--contracts", "filesystem", "--", *official.filesystem(folder))

    assert ran.status == 0 and ran.having("established") == set(ran.findings)
    assert {"write_file undo", "edit_file undo", "move_file undo"} < set(ran.findings)


def test_the_shipped_contract_of_the_memory_server_holds(probe, tmp_path):
    def entity(name):
        return {"name": name, "entityType": "probe", "observations": []}

    def graph(value):
        return {"tool": "read_graph", "value": f"length(reply.json.{value})"}

    made = {
        "tool": "create_entities",
        "arguments": {"entities": [entity("{marker}"), entity("{marker}b")]},
    }
    relation = {"from": "{marker}", "to": "{marker}", "relationType": "knows"}
    plan = json.loads(documented(0))["probes"] | {
        "create_relations": {
            "setup": [made],
            "arguments": {"relations": [relation]},
            "observe": graph("relations"),
        },
        "add_observations": {
            "setup": [made],
            "arguments": {"observations": [{"entityName": "{marker}", "contents": ["seen"]}]},
            "observe": graph("entities[].observations[]"),
        },
        "delete_entities": {
            "setup": [made],
            "arguments": {"entityNames": ["{marker}"]},
            "observe": graph("entities"),
        },
        "open_nodes": {"arguments": {"names": ["{marker}"]}, "beside": "create_entities"},
    }

    ran = probe(plan, "--contracts", "memory", "--", *official.memory(tmp_path / "graph.jsonl"))

    assert ran.status == 0 and ran.having("not tested") == {"read_graph read_only"}
    assert {f"{name} undo" for name in plan if "observe" in plan[name]} < ran.having("established")
