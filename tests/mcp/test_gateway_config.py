"""What `onceward mcp` makes of a config file and of its flags."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import gateways
from typer.testing import CliRunner

from onceward._cli import cli
from onceward._core.errors import Invalid
from onceward._mcp.config import loading

FILES = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", "/data"]}
WEB = {"type": "http", "url": "https://tools.example/mcp"}
CONTRACTS = {"format": 1, "tools": {"send": {"idempotent": True}}}


@pytest.fixture
def read(tmp_path):
    return lambda servers, **top: loading.from_file(gateways.config_file(tmp_path, servers, **top))


def test_a_clients_file_is_taken_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    monkeypatch.setenv("EMPTY", "")
    servers = {
        "my files": {
            **FILES,
            "autoApprove": [],
            "timeout": 6e4,
            "env": {"N": 1, "A": "${env:KEY}"},
        },
        "web": {**WEB, "headers": {"Authorization": "Bearer ${KEY}", "X": "${EMPTY:-else}"}},
        "older": {"type": "sse", "url": "http://${HOST_OF_IT:-localhost}:9/sse"},
        "off": {"command": "${NOT_SET}", "disabled": True},
    }
    path, found = tmp_path / "mcp.json", []
    for key, encoding in (("mcpServers", "utf-8"), ("servers", "utf-8-sig"), ("servers", "utf-16")):
        text = json.dumps({key: servers, "inputs": [], "theme": "dark"}, indent=2)
        path.write_text(text, encoding=encoding, newline="\r\n")
        found.append(loading.from_file(path))
    assert found[0] == found[1] == found[2]
    (files, web, older), rules = found[0]
    assert (files.name, files.prefix, files.timeout, rules) == ("my_files", "my_files", 60, {})
    assert files.source.env == {"N": "1", "A": "sesame"}
    assert web.source == (WEB["url"], {"Authorization": "Bearer sesame", "X": "else"}, False)
    assert older.source == ("http://localhost:9/sse", {}, True)


def test_an_editors_file_has_comments_variables_and_an_environment_file(tmp_path):
    text = """// "mine"
    {"mcp": {"servers": {
        "a": {"command": "~/run", "args": ["${workspaceFolder}${/}x", 80, "//, ]"], /* , */
              "env": {"B": "wins",}, "envFile": "${workspaceFolder}/.env", "headers": null},
        "b": {"url": "http://x/sse", "includeTools": ["get", "put"], "excludeTools": ["put"]},
        "c": {"url": "http://x/sse", "transport": "streamable_http"},
        "d": {"type": "ws", "enabled": false}, // off
    }}}"""
    env = "# note\nexport A = 'a#$'\nB=loses\nC=\"é é\" # why\n\nD=\nE=x y=z # why\n"
    path = tmp_path / ".vscode" / "mcp.json"
    path.parent.mkdir()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding=encoding, newline="\r\n")
        (tmp_path / ".env").write_text(env, encoding=encoding, newline="\r\n")
        (a, b, c), _ = loading.from_file(path)
        assert a.source.command == [str(Path.home() / "run"), f"{tmp_path}/x", "80", "//, ]"]
        assert a.source.env == {"A": "a#$", "B": "wins", "C": "é é", "D": "", "E": "x y=z"}
        assert (b.source.sse, c.source.sse) == (True, False)
        assert [tool for tool in ("get", "put", "drop") if b.allows(tool)] == ["get"]

    for line in ("A=$sesame", "A=sesame#b", 'A="sesame', "sesame"):
        (tmp_path / ".env").write_text(f"\n{line}")
        with pytest.raises(Invalid, match="line 2: it must be NAME=VALUE") as failed:
            loading.from_file(path)
        assert "sesame" not in str(failed.value)


def test_a_file_that_starts_its_own_gateway_is_refused(read, tmp_path):
    for args in (["--config", str(tmp_path / "mcp.json")], ["--config=mcp.json"]):
        with pytest.raises(Invalid, match="gateway on this same file"):
            read({"a": {"command": "onceward", "args": ["mcp", *args], "cwd": "."}})
    assert read({"a": {"command": "onceward", "args": ["mcp", "--config", "other.json"]}})


@pytest.mark.parametrize(
    "args",
    [
        ["-c", "shop --key sesame"],
        ["--index", "https://sesame@x", "shop"],
        ["--key", "sesame", "shop"],
    ],
)
def test_a_servers_name_holds_no_secret(args):
    assert re.fullmatch("shop-[0-9a-f]{8}", loading.from_command(["sh", *args], {}).name)


def test_contracts_are_shipped_beside_the_config_or_inline(read, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(CONTRACTS))
    sources = {"a": "filesystem", "b": "own.json", "c": CONTRACTS}
    servers = {name: {**FILES, "onceward": {"contracts": c}} for name, c in sources.items()}
    (shipped, beside, inline), rules = read(servers, onceward={"workflows": True, "lease": 2})
    assert "edit_file" in shipped.contracts
    assert beside.contracts == inline.contracts and inline.contracts["send"].idempotent
    assert rules == {"workflows": True, "lease": 2}


def test_switching_a_server_off_renames_no_tools(read):
    assert read({"a": FILES})[0][0].prefix == ""
    assert read({"a": FILES, "b": {**WEB, "disabled": True}})[0][0].prefix == "a"


def test_a_place_changes_with_all_that_says_which_server_it_is(read):
    changes = [{}, {"args": ["/other"]}, {"env": {"A": "1"}}, {"cwd": "/"}]
    servers = [FILES | change for change in changes] + [WEB, WEB | {"headers": {"A": "1"}}]
    places = [read({"a": server})[0][0].place for server in servers]
    assert len(set(places)) == len(places) and re.fullmatch("[0-9a-f]{12}", places[0])
    assert read({"a": FILES | {"onceward": {"timeout": 1}}})[0][0].place == places[0]
    (named,), _ = read({"a": FILES | {"onceward": {"id": "shared files"}}})
    assert (named.name, named.place) == ("shared files", "")


def test_a_command_is_known_by_its_words_and_its_surroundings(monkeypatch, tmp_path):
    def entry(*more):
        return loading.from_command([sys.executable, "-m", "mcp_server_git", *more], {})

    first = entry()
    assert re.fullmatch("mcp_server_git-[0-9a-f]{8}", first.name)
    assert entry("--verbose").name != first.name
    for name in ("SHLVL", "TERM_PROGRAM", "ONCEWARD_KEY_FILE"):
        monkeypatch.setenv(name, "7")
    assert entry().place == first.place and "ONCEWARD_KEY_FILE" not in entry().source.env
    monkeypatch.setenv("MEMORY_FILE_PATH", "other")
    second = entry()
    monkeypatch.chdir(tmp_path)
    assert len({first.place, second.place, entry().place}) == 3 and entry().name == first.name


@pytest.mark.parametrize(
    ("servers", "top", "cause"),
    [
        ({}, {}, "no server that is enabled"),
        ({"a": {}}, {}, "server 'a': It needs either a command"),
        ({"a": FILES | {"url": "http://x"}}, {}, "either a command"),
        ({"a": FILES | {"args": "-y"}}, {}, "at mcpServers.a.args: "),
        ({"a": FILES | {"args": ["${NOT_SET}"]}}, {}, "${NOT_SET}, which is not set"),
        ({"a": FILES | {"args": ["${input:key}"]}}, {}, "${input:key}, which is not set"),
        ({"a": FILES | {"args": ["${workspaceFolder}"]}}, {}, "${workspaceFolder}, which is not"),
        ({"a": FILES | {"args": ["${config:a.b}"]}}, {}, "${config:a.b}, which is not set"),
        ({"a": FILES | {"envFile": "gone.env"}}, {}, "gone.env cannot be read"),
        ({"a": WEB | {"envFile": ".env"}}, {}, "envFile would have no effect"),
        ({"a": {"url": "ftp://x"}}, {}, "Its url must be http"),
        ({"a": {"url": "http://x:port"}}, {}, "valid port"),
        ({"a": WEB | {"headers": {"A": "x\r\nB: y"}}}, {}, "header 'A' has a character"),
        ({"a": FILES | {"onceward": {"contract": "git"}}}, {}, "a.onceward.contract: there is no"),
        ({"a": FILES | {"onceward": {"contracts": "gti"}}}, {}, "nor one of the shipped"),
        ({"a": FILES | {"onceward": {"contracts": {}}}}, {}, "Its contracts, at format"),
        ({"a": FILES | {"onceward": {"id": "a@b"}}}, {}, "The name of a server"),
        ({"a b": FILES, "a__b": WEB}, {}, "too like that of 'a b'"),
        ({"a": FILES, "b": WEB | {"onceward": {"id": "a"}}}, {}, "too like that of 'a'"),
        ({str(n): WEB for n in range(101)}, {}, "limit of 100"),
        ({"a": FILES}, {"onceward": {"workflow": True}}, "at onceward.workflow: there is no"),
        ({"a": FILES}, {"onceward": {"require": ["safe"]}}, "'safe' is none of unknown-safe"),
    ],
)
def test_a_mistake_gets_its_place_and_cause(read, servers, top, cause):
    with pytest.raises(Invalid, match=re.escape(cause)):
        read(servers, **top)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Give either --config"),
        ("--config mcp.json -- sh", "Give either --config"),
        ("--config mcp.json --id a", "--id goes in a server's"),
        ("--timeout nan -- sh", "at timeout"),
        ("--replay-window -1 -- sh", "at replay_window"),
        ("--port 1 -- sh", "need --http"),
        ("--http --port 0 --host 0.0.0.0 -- sh", "--tls-cert"),
        ("--http --port 0 --behind-proxy 127.0.0.1 -- sh", "Give --tokens"),
        ("--http --tokens short.json -- sh", "token of ann in short.json must be 16 to"),
        ("--http --tokens twice.json -- sh", "is also that of ann"),
        ("--http --tokens none.json -- sh", "object of names and tokens"),
    ],
)
def test_a_bad_command_line_starts_nothing(tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    twice = dict.fromkeys(("ann", "bob"), "x" * 16)
    for name, tokens in {"short": {"ann": "x"}, "twice": twice, "none": {}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(tokens))
    with pytest.raises(Invalid, match=re.escape(cause)):
        CliRunner().invoke(cli, ["mcp", *line.split()], catch_exceptions=False)


def test_a_command_that_does_not_exist_ends_the_gateway():
    command = [gateways.ONCEWARD, "mcp", "--", "no-such-\x1b[31mserver"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (1, "")
    assert ran.stderr.startswith("Error: no-such-\\x1b[31mserver is no program")
