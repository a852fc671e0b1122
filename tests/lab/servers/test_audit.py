"""`onceward audit` of saved lists."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from support.commands import HOSTILE
from support.in_process import refusal, report, run
from support.listers import HINTS, SHARED, saved, tool
from support.paths import ROOT

from onceward._contracts import files
from onceward._contracts.pins import pin

PAGE = ROOT / "docs" / "audit.md"
STALE = "sha256:" + "0" * 32
SAFE = {
    "key": ["id"],
    "dedupes_for": 86400,
    "resource": "args.id",
    "undo": {"tool": "pay", "arguments": {"id": "args.id"}, "dedupes_for": 86400},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(*tools):
    return saved(Path("tools.json"), tools)


def contracts(**tools):
    return "--contracts", saved(Path("mine.json"), {"format": 1, "tools": tools})


def audited(*arguments, exits=0):
    return {found["name"]: found for found in report("audit", *arguments, exits=exits)["tools"]}


def verdicts(found):
    return {name: anomaly["verdict"] for name, anomaly in found["anomalies"].items()}


def kinds(found):
    return [(finding["kind"], finding["fault"]) for finding in found["findings"]]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the saved lists of real servers")
def test_real_lists_read_alike_in_each_form_and_their_starters_change_nothing():
    paths = sorted(SHARED.glob("*.json"))
    assert paths
    for path in paths:
        tools = json.loads(path.read_text())["tools"]
        found = audited(path, "--starter", path.name)

        assert list(found) == [t["name"] for t in tools]
        for t in tools:
            said = t.get("annotations", {})
            expected = {h: json.dumps(said[h]) if h in said else "omitted" for h in HINTS}
            assert found[t["name"]]["hints"] == expected
        assert audited(listed(*tools)) == found
        reply = {"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}}
        assert audited(saved(Path("reply.json"), reply)) == found
        starter = files.load(path.name).tools
        assert {name: c.pin for name, c in starter.items()} == {t["name"]: pin(t) for t in tools}
        again = audited(path, "--contracts", path.name)
        assert [t["kind"] for t in again.values()] == [t["kind"] for t in found.values()]
        assert [*map(verdicts, again.values())] == [*map(verdicts, found.values())]


def test_it_prints_what_the_docs_show():
    text = PAGE.read_text()
    Path("shop.json").write_text(re.search(r"```json\n(.*?)```", text, re.S)[1])
    shown = re.search(r"\$ onceward audit shop.json\n(.*?)```", text, re.S)[1]

    printed = " ".join(run("audit", "shop.json", exits=1).stdout.split())

    for passage in shown.split("...\n"):
        assert " ".join(passage.split()) in printed


def test_false_omitted_and_malformed_are_kept_apart():
    odd = tool("odd", readOnlyHint="yes", destructiveHint=False, idempotentHint=1, cost="high")
    flat = tool("flat") | {"annotations": ["readOnlyHint"]}

    found = audited(listed(odd, flat, tool("null", readOnlyHint=None)), exits=1)

    assert list(found["odd"]["hints"].values()) == ["malformed", "false", "malformed", "omitted"]
    assert found["odd"]["annotations"] == odd["annotations"]
    assert found["odd"]["findings"][0]["message"] == 'readOnlyHint is "yes", not a boolean'
    assert not found["odd"]["read_only"]
    assert set(found["flat"]["hints"].values()) == {"malformed"}
    assert set(found["null"]["hints"].values()) == {"omitted"}


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (tool("t", readOnlyHint=True, destructiveHint=True), [("contradiction", True)]),
        (tool("t", {"read_only": True}, readOnlyHint=False), [("contradiction", True)]),
        (tool("t", {"read_only": True}, destructiveHint=True), [("contradiction", True)]),
        (tool("t", {"dedupes_for": 900}, readOnlyHint=True), [("contradiction", True)]),
        (tool("t", {"idempotent": True}, idempotentHint=False), [("contradiction", True)]),
        (tool("t", read_only_hint=True), [("malformed", True)]),
        (tool("t") | {"readOnlyHint": True}, [("malformed", True)]),
        ({"name": "t"}, [("malformed", True)]),
        (tool("t", {"dedupes_for": "long"}), [("misfit", True)]),
        (tool("t", {"undo": {"tool": "absent"}}), [("misfit", True)]),
        (tool("deleteUser", readOnlyHint=True), [("suspect", False)]),
        (tool("settings", readOnlyHint=True, idempotentHint=False), []),
    ],
)
def test_a_finding_fails_the_audit_only_if_it_is_a_fault(definition, expected):
    exits = int(any(fault for _, fault in expected))

    (found,) = audited(listed(definition), exits=exits).values()

    assert kinds(found) == expected


def test_no_hint_improves_the_verdict_of_a_write():
    hopeful = tool("hopeful", idempotentHint=True, destructiveHint=False, openWorldHint=False)
    torn = tool("torn", readOnlyHint=True, destructiveHint=True)

    found = audited(listed(tool("plain"), hopeful, torn, tool("look", readOnlyHint=True)), exits=1)

    assert verdicts(found["plain"]) == verdicts(found["hopeful"]) == verdicts(found["torn"])
    assert verdicts(found["plain"])["A1"] == "not excluded"
    read = found["look"]["anomalies"]["A1"]
    assert (read["verdict"], read["basis"]) == ("excluded", "assumed")


def test_a_contract_improves_verdicts_until_it_is_refuted_or_drifts():
    refuted = {"key": ["id"], "dedupes_for": 86400, "probed": {"dedupes_for": "refuted"}}
    source = listed(
        tool("pay", SAFE),
        tool("mail", {"staged": True}),
        tool("refuted", refuted),
        tool("drifted", {"dedupes_for": 86400, "pin": STALE}),
    )

    found = audited(source, exits=1)

    assert [a for a, verdict in verdicts(found["pay"]).items() if verdict != "excluded"] == ["A5"]
    assert (found["pay"]["contract_source"], found["pay"]["contract"]) == ("server", SAFE)
    assert verdicts(found["mail"])["A4"] == verdicts(found["mail"])["A5"] == "excluded"
    assert verdicts(found["refuted"])["A1"] == "excluded by holding"
    assert verdicts(found["drifted"])["A1"] == "excluded by holding"
    assert found["drifted"]["pin"] in found["drifted"]["findings"][0]["message"]


def test_the_users_file_wins_and_is_checked_against_the_list():
    pay, look = tool("pay", SAFE), tool("look", readOnlyHint=True)
    mine = contracts(pay={"pin": pin(pay)}, look={"pin": pin(look)})

    found = audited(listed(pay, look), *mine)
    assert kinds(found["pay"]) == [("override", False)]
    assert kinds(found["look"]) == [("contradiction", False)]
    assert verdicts(found["pay"])["A1"] == verdicts(found["look"])["A1"] == "not excluded"

    changed = report("audit", listed(look | {"inputSchema": {}}), *mine, exits=1)
    assert kinds(changed) == [("unlisted", True)]
    assert kinds(changed["tools"][0]) == [("misfit", True)]


def test_require_fails_on_each_tool_that_falls_short():
    source = listed(tool("pay", SAFE), tool("mail"))

    assert report("audit", source, "--require", "A6,a8")["ok"]
    found = report("audit", source, "--require", "A1", "--require", "A5", exits=1)
    assert found["unmet"] == {"A1": ["mail"], "A5": ["pay", "mail"]}
    run("audit", source, "--require", "A9", exits=2)


def test_a_list_with_a_repeated_name_or_another_page_is_at_fault():
    page = {"tools": [tool("t", readOnlyHint=True), tool("t")], "nextCursor": "2"}

    found = report("audit", saved(Path("page.json"), page), "--starter", "new.json", exits=1)

    assert kinds(found) == [("duplicate", True), ("partial", True)]
    assert [t["read_only"] for t in found["tools"]] == [True, False]
    assert files.load("new.json").tools == {}


def test_a_starter_promises_nothing_new_and_loses_nothing():
    source = listed(
        tool("pay", SAFE),
        tool("put", idempotentHint=True),
        tool("look", readOnlyHint=True),
        tool("torn", readOnlyHint=True, destructiveHint=True),
        tool("drifted", {"dedupes_for": 86400, "pin": STALE}),
        tool("garbled", {"dedupes_for": "long"}),
        tool("n" * 200),
    )

    done = run("audit", source, "--starter", "new.json", exits=1)

    entries = json.loads(Path("new.json").read_text())["tools"]
    assert all(entry.pop("note") and entry.pop("pin") for entry in entries.values())
    assert entries == {
        "pay": SAFE,
        "put": {},
        "look": {"read_only": True},
        "torn": {},
        "drifted": {"dedupes_for": 86400},
    }
    assert done.stderr.count("is left out") == 2
    before, after = audited(source, exits=1), audited(source, "--contracts", "new.json", exits=1)
    for name in before:
        assert verdicts(after[name]) == verdicts(before[name])
        assert after[name]["retries_sent"] == before[name]["retries_sent"]
        assert kinds(after[name]) == kinds(before[name])


def test_a_starter_keeps_the_users_contracts_and_replaces_no_file():
    source, mine = listed(tool("pay"), tool("new")), contracts(pay=SAFE)
    before = Path("mine.json").read_text()

    assert "exists" in refusal("audit", source, "--starter", "mine.json")
    run("audit", source, *mine, "--starter", "new.json", exits=1)

    assert Path("mine.json").read_text() == before
    found = audited(source, "--contracts", "new.json")
    assert found["pay"]["contract"] == SAFE | {"pin": found["pay"]["pin"]}
    assert found["new"]["contract_source"] == "file"


def test_the_schema_takes_a_starter_and_rejects_a_mistake():
    validator = jsonschema.Draft202012Validator(json.loads(run("audit", "--schema").stdout))
    run("audit", listed(tool("pay", SAFE), tool("mail")), "--starter", "new.json")

    validator.check_schema(validator.schema)
    validator.validate(json.loads(Path("new.json").read_text()))
    assert not validator.is_valid({"format": 1, "tools": {"pay": {"dedupe_for": 1}}})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    tools = [tool("café", readOnlyHint=True)]
    text = json.dumps(tools, indent=1, ensure_ascii=False)
    Path("windows.json").write_text(text, encoding, newline="\r\n")

    assert audited("windows.json") == audited(listed(*tools))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1, column 1"),
        ('{"mcpServers": {}}', "no list of tools"),
        ('{"tools": {}}', 'no list under "tools"'),
        ('[{"name": "a"}, {"name": 7}]', "no name for tool 2"),
        ('{"id": 1, "error": {"code": 1, "message": "log in first"}}', "log in first"),
        pytest.param("[" * 200 + "]" * 200, "nested deeper", id="deep"),
        pytest.param(json.dumps([{"name": "t"}] * 10_001), "10,000 tools", id="long"),
    ],
)
def test_a_bad_file_gets_its_cause(text, cause):
    Path("bad.json").write_text(text)

    assert cause in refusal("audit", "bad.json")
    assert cause in refusal("census", "bad.json")


def test_a_servers_text_stays_text():
    source = listed(tool(HOSTILE, {HOSTILE: 1}, readOnlyHint=HOSTILE), tool("\ud800"))

    done = run("audit", source, "--require", "A1", "--starter", "new.json", exits=1)

    assert "[bold red]x[/] :smile: \\x1b[2J" in done.stdout
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    assert files.load("new.json").format == 1


def test_only_what_follows_two_dashes_is_run():
    script = Path("server").absolute()
    script.write_text("#!/bin/sh\ntouch ran\n")
    script.chmod(0o755)

    assert "not JSON" in refusal("audit", script)
    run("audit", script, "--", script, exits=2)
    run("audit", exits=2)
    assert not Path("ran").exists()
    refusal("audit", "--", script)
    assert Path("ran").exists()
