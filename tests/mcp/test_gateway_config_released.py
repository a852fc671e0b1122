"""A server keeps the name and place that the release gave it, since stored keys hang on them."""

import json
import os
import socket

import pytest

from onceward._mcp.config import loading

ENV_FILE = "export A = 'a#$\\\\n'\nB=loses\nC=\"é é\" # why\n\nD=\nE=x y=z # why\nF=C:\\dir\n"
SERVERS = {
    "my files": {"command": "npx", "args": ["-y", "files", 80], "cwd": "/", "timeout": 60},
    "env": {"command": "x", "cwd": "/", "envFile": ".env", "env": {"B": "${KEY}", "N": True}},
    "bare": {"command": "sh", "args": ["-c", "echo $KEY"], "cwd": "/", "env": {"T": "$KEY"}},
    "web": {"url": "https://x.example/mcp", "headers": {"Authorization": "Bearer ${env:KEY}"}},
    "older": {"serverUrl": "https://x.example/sse"},
    "gemini": {"httpUrl": "https://x.example/sse", "headers": {"A": "$KEY"}},
    "more": {"url": "https://x.example/mcp", "bearer_token_env_var": "KEY"},
    "é": {"command": "x", "onceward": {"id": "shared"}},
}
RELEASED = [
    ("my_files", "1068a6c9b4ae"),
    ("env", "a03b4c0e577d"),
    ("bare", "3263522b5146"),
    ("web", "67e47920d071"),
    ("older", "380bd997906d"),
    ("gemini", "36703686c7f0"),
    ("more", "9d6ecfe9aa4c"),
    ("shared", ""),
]


@pytest.fixture(autouse=True)
def surroundings(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "host")
    monkeypatch.setattr(os, "environ", {"KEY": "sesame", "SHLVL": "2", "PATH": "/bin"})
    monkeypatch.chdir("/")


@pytest.mark.parametrize("folder", ["plain", ".gemini"])
def test_a_configs_servers(tmp_path, folder):
    path = tmp_path / folder / "settings.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"mcpServers": SERVERS}))
    path.with_name(".env").write_text(ENV_FILE)
    entries, _ = loading.from_file(path)
    # The release passed these on unread, so they now reach the server with another token.
    read_anew = {"more", *(("bare", "gemini") if folder == ".gemini" else ())}
    assert [entry.name for entry in entries] == [name for name, _ in RELEASED]
    assert {e.name for e in entries if (e.name, e.place) not in RELEASED} == read_anew


def test_a_command():
    del os.environ["PYTEST_CURRENT_TEST"]
    entry = loading.from_command(["sh", "-c", "shop --key sesame"], {})
    assert (entry.name, entry.place) == ("shop-37524fb7", "f0c1cab1fe96")
