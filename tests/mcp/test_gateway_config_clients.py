"""The settings files of the common clients: what they declare is enforced or refused."""

import json
import re

import pytest

from onceward._core.errors import Invalid
from onceward._mcp.config import loading, syntax

RUN = {"command": "run"}
WEB = {"url": "https://tools.example/mcp"}
CODEX = """
model = "any"  # the client's own

[mcp_servers.docs]
command = "sh"
args = ["-c", "serve ${PORT}"]
env_vars = ["KEY", { name = "OTHER", source = "local" }, "NOT_SET"]
enabled_tools = ["get", "put"]
disabled_tools = ["put"]
startup_timeout_sec = 20
tool_timeout_sec = 1200
required = true
env = { OTHER = "mine" }
tools.get.approval_mode = "approve"

[mcp_servers.web]
url = "https://tools.example/mcp"
bearer_token_env_var = "KEY"
http_headers = { Region = "eu", authorization = "stale" }
env_http_headers = { Team = "OTHER" }

[mcp_servers.web.onceward]
id = "billing"

[mcp_servers.off]
enabled = false
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    monkeypatch.setenv("OTHER", "blue")

    def read(document, name="mcp.json"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        text = document if isinstance(document, str) else json.dumps(document)
        path.write_text(text, newline="\r\n")
        return loading.from_file(path)[0]

    return read


def one(server, **top):
    return {"mcpServers": {"a": server}, **top}


def allowed(entry):
    return [tool for tool in ("get", "put", "drop") if entry.allows(tool)]


def test_codex(read):
    docs, web = read("\ufeff" + CODEX, "config.toml")
    assert docs.source.command == ["sh", "-c", "serve ${PORT}"]
    assert docs.source.env == {"KEY": "sesame", "OTHER": "mine"}
    assert (docs.timeout, docs.read_timeout, docs.start_timeout) == (1200, 1200, 20)
    assert docs.required and allowed(docs) == ["get"]
    headers = {"Region": "eu", "Team": "blue", "Authorization": "Bearer sesame"}
    assert (web.name, web.source.headers, web.timeout) == ("billing", headers, 50)


def test_a_codex_server_with_another_token_is_in_another_place(read, monkeypatch):
    text = '[mcp_servers.a]\nurl = "http://x"\nbearer_token_env_var = "KEY"'
    (first,) = read(text, "config.toml")
    monkeypatch.setenv("KEY", "another account")
    assert read(text, "config.toml")[0].place != first.place


def test_zed(read):
    text = """// Zed settings
    {"context_server_timeout": 90, "context_servers": {
        "new": {"source": "custom", "command": "run", "args": ["$KEY"], "timeout": 1800},
        "old": {"command": {"path": "run", "args": ["x"], "env": {"A": "1"}}, "settings": {}},
        "extension": {"enabled": false, "settings": {}},
    }} // no line end"""
    new, old = read(text, "settings.json")
    assert (new.source.command, new.timeout) == (["run", "$KEY"], 1800)
    assert (old.source.command, old.source.env, old.timeout) == (["run", "x"], {"A": "1"}, 90)


def test_gemini(read):
    server = RUN | {"env": {"A": "$KEY/${OTHER}", "B": "$NOT_SET"}, "timeout": 1500, "trust": True}
    document = {
        "mcpServers": {"a": server, "b": RUN, "c": RUN},
        "mcp": {"allowed": ["a", "b", "of another file"], "excluded": ["b"]},
        "tools": {"exclude": ["run_shell_command", "a__put", "drop"]},
    }
    (a,) = read(document, ".gemini/settings.json")
    assert (a.source.env, a.timeout) == ({"A": "sesame/blue", "B": "$NOT_SET"}, 1.5)
    assert (a.prefix, allowed(a), a.named) == ("a", ["get"], {})
    assert read(one(RUN | {"args": ["$KEY"]}))[0].source.command == ["run", "$KEY"]


def test_windsurf(read, tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    server = {"serverUrl": WEB["url"], "headers": {"A": "${file:token}"}, "disabledTools": ["put"]}
    (a,) = read(one(server), "mcp_config.json")
    assert (a.source.headers, allowed(a)) == ({"A": "sesame"}, ["get", "drop"])


def test_claude_code_has_servers_and_switches_for_each_project(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here = {"mcpServers": {"onceward": RUN | {"timeout": 9000}}, "disabledMcpServers": ["a"]}
    projects = {str(tmp_path): here, "/elsewhere": {"mcpServers": {"other": RUN}}}
    (own,) = read(one(RUN, projects=projects, history=[0] * 100_000), ".claude.json")
    assert (own.name, own.timeout) == ("onceward", 9)


def test_a_timeout_is_in_its_clients_unit(read):
    def timeout(given, name="mcp.json", **more):
        return read(one(RUN | {"timeout": given, **more}), name)[0].timeout

    assert [timeout(60), timeout(30_000), timeout(1800, "cline_mcp_settings.json")] == [
        60,
        30,
        1800,
    ]
    assert timeout(1800, onceward={"timeout": 7}) == 7


def test_every_filter_counts(read):
    filters = {"tools": ["*"], "includeTools": ["get", "put"], "enabledTools": ["get", "drop"]}
    assert allowed(read(one(RUN | filters))[0]) == ["get"]
    assert allowed(read(one(RUN | {"excludeTools": ["get"], "disabledTools": ["put"]}))[0]) == [
        "drop"
    ]
    assert allowed(read(one(RUN | {"tools": []}))[0]) == []


def test_what_asks_for_nothing_passes(read):
    more = {"oauth": {"enabled": False}, "alwaysAllow": ["get"], "description": "", "_args": []}
    assert read(one(WEB | more | {"env": {"ONCEWARD_APP": "x"}, "remote": False}, servers={}))


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (one(RUN | {"oncewards": {}}), 'mcpServers.a.oncewards: it would be ignored. Write "once'),
        (one(RUN | {"OnceWard": {"id": "a"}}), "a.OnceWard: it would be ignored"),
        (one(RUN, onceword={"workflows": True}), "at onceword: it would be ignored"),
        (one(RUN, **{"onceward.workflows": True}), "at onceward.workflows: it would be ignored"),
        (one(RUN | {"contracts": "git"}), 'a.contracts: it would be ignored. It goes in an "once'),
        (one(RUN | {"env": {"onceward": {"id": "a"}}}), "a.env.onceward: it would be ignored"),
        ({"mcp": {"servers": {"a": RUN}, "onceward": {"app": "a"}}}, "mcp.onceward: it would be"),
        ({"servers": {"a": RUN, "onceward": {"app": "a"}}}, "goes at the top, or directly in"),
        (one(RUN | {"onceward": {"contract": "git"}}), "Did you mean 'contracts'?"),
        (one(RUN, onceward={"replayWindow": 1}), "Did you mean 'replay_window'?"),
        (one(RUN | {"exclude_tools": ["put"]}), "Write 'excludeTools'"),
        (one(RUN | {"disable": True}), "'disable' would be ignored. Write 'disabled'"),
        (one(RUN, mcp={"excluded": ["A"]}), "has no server 'A'. Write 'a'"),
        (one(RUN, servers={"b": RUN}), "under both mcpServers and servers"),
        ({"mcpservers": {"a": RUN}}, "has no servers. They go under one of mcpServers"),
        (one(RUN | {"timeout": 1800}), "could be seconds or milliseconds"),
        (one(RUN | {"sandboxEnabled": True}), "sandboxEnabled cannot be enforced"),
        (one(RUN | {"tools": {"put": {"approval_mode": "prompt"}}}), "approval_mode cannot be"),
        (one(WEB | {"oauth": {"clientId": "sesame"}}), "does no OAuth"),
        (one(WEB | {"headersHelper": "sesame"}), "headersHelper cannot be enforced"),
        (one(WEB | {"bearer_token_env_var": "NOT_SET"}), "The variable NOT_SET that its bearer"),
        (one(WEB | {"env_http_headers": {"A": "sesame_1"}}), "The variable that its env_http"),
        (one(RUN | {"bearer_token_env_var": "KEY"}), "would have no effect"),
        (one(RUN | {"onceward": {"contracts": "a\0.json"}}), "no name that a file can have"),
        ('{"servers": {/* a\n*/ "a": {"cwd": "C:\\dir"}}}', "line 2, column 20: it is not JSON"),
        ('{"servers": {"a": {}, "a": {}}}', "'a' appears twice"),
        (one(RUN | {"args": [[]] * 60_000}), "more values than the limit of 50,000"),
        (one(RUN | {"args": ["${PATH}" * 140_000]}), "more than the limit of 262,144 characters"),
        (" " * (2 << 20), "larger than the limit of 1,048,576 bytes"),
        ("[" * 200 + "]" * 200, "nested deeper than the limit"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_would_be_dropped_is_refused(read, document, cause):
    with pytest.raises(Invalid, match=re.escape(cause)) as refused:
        read(document)
    assert "sesame" not in str(refused.value)


def test_an_environment_file_keeps_backslashes_and_lines():
    text = "A='C:\\dir\\'\rB=\\\\host\\x\nC=\"one\\ntwo\"\nD='one\r\ntwo'\nE= # none\n"
    assert syntax.read_env(text, ".env") == {
        "A": "C:\\dir\\",
        "B": "\\\\host\\x",
        "C": "one\ntwo",
        "D": "one\ntwo",
        "E": "",
    }
