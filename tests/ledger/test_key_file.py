"""The key file, and the settings that say where it is."""

import json
import multiprocessing
import os
import stat
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from onceward import _settings as settings
from onceward._core.errors import Misconfigured
from onceward._ledger import keys

SECRET = "5e" * 32
RACERS = 4


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a home" / "keys.json"


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "src").mkdir(parents=True)
    (folder / "pyproject.toml").touch()
    return folder


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    path.chmod(0o600)


def test_a_new_file_is_private_and_holds_one_fresh_key(path):
    other = path.with_name("other.json")
    keys.create(path)
    keys.create(other)

    assert {version: len(secret) for version, secret in keys.load(path).items()} == {1: 32}
    assert keys.load(path) != keys.load(other)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert sorted(path.parent.iterdir()) == [path, other]


def test_an_existing_file_is_never_replaced(path):
    write(path, b"not even a key file")

    keys.ensure(path)
    with pytest.raises(Misconfigured, match="onceward keys rotate"):
        keys.create(path)
    with pytest.raises(Misconfigured, match="malformed"):
        keys.rotate(path)

    assert path.read_bytes() == b"not even a key file"


def race(folder, barrier):
    barrier.wait()
    try:
        keys.create(folder / "created.json")
        won = True
    except Misconfigured:
        won = False
    barrier.wait()
    keys.ensure(folder / "keys.json")
    first = keys.load(folder / "keys.json")[1]
    return won, first, [keys.rotate(folder / "keys.json") for _ in range(5)]


def test_racing_processes_agree_on_one_key_and_lose_no_rotation(path):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(RACERS, context) as pool:
        barrier = manager.Barrier(RACERS, timeout=60)
        outcomes = pool.map(race, [path.parent] * RACERS, [barrier] * RACERS)
        wins, firsts, versions = zip(*outcomes, strict=True)

    assert wins.count(True) == 1
    assert set(firsts) == {keys.load(path)[1]}
    assert sorted(v for own in versions for v in own) == list(range(2, 2 + 5 * RACERS))
    assert len(set(keys.load(path).values())) == 1 + 5 * RACERS


def test_rotation_keeps_old_keys_the_mode_the_owner_and_a_symlink(path, tmp_path):
    write(path, {"format": 1, "keys": {"9": SECRET}})
    owner = (65534, 65534) if os.geteuid() == 0 else (os.geteuid(), path.stat().st_gid)
    os.chown(path, *owner)
    path.chmod(0o400)
    link = tmp_path / "link.json"
    link.symlink_to(path)

    assert [keys.rotate(link), keys.rotate(link)] == [10, 11]

    assert link.is_symlink()
    assert sorted(keys.load(path)) == [9, 10, 11]
    assert keys.load(path)[9] == bytes.fromhex(SECRET)
    assert (path.stat().st_uid, path.stat().st_gid) == owner
    assert stat.S_IMODE(path.stat().st_mode) == 0o400


def test_a_rotation_that_cannot_be_written_changes_nothing(path, monkeypatch):
    keys.create(path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Misconfigured, match="No space left"):
        keys.rotate(path)

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("use", [keys.load, keys.rotate])
def test_a_missing_file_names_the_command_that_makes_one(path, use):
    with pytest.raises(Misconfigured, match="onceward keys new"):
        use(path)


def test_a_folder_is_not_a_key_file(tmp_path):
    with pytest.raises(Misconfigured, match="not a file"):
        keys.load(tmp_path)


@pytest.mark.parametrize("mode", [0o640, 0o620, 0o604, 0o602], ids=oct)
def test_a_file_open_to_others_is_refused(path, mode):
    keys.create(path)
    path.chmod(mode)

    with pytest.raises(Misconfigured, match=f"chmod 600 '{path}'"):
        keys.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads_the_same(path, encoding):
    keys.create(path)
    before = keys.load(path)
    write(path, path.read_text().replace("\n", "\r\n").encode(encoding))

    assert keys.load(path) == before


MALFORMED = {
    "empty": b"",
    "bare secret": SECRET.encode(),
    "cut short": f'{{"format": 1, "keys": {{"1": "{SECRET}'.encode(),
    "not text": b"\xff" + SECRET.encode(),
    "too deep": b"[" * 100_000,
    "repeated": f'{{"format": 1, "keys": {{"1": "{SECRET}", "1": "{"0" * 64}"}}}}'.encode(),
    "a list": [SECRET],
    "no format": {"keys": {"1": SECRET}},
    "no keys": {"format": 1, "keys": {}},
    "version zero": {"format": 1, "keys": {"0": SECRET}},
    "swapped": {"format": 1, "keys": {SECRET: "1"}},
    "short secret": {"format": 1, "keys": {"1": SECRET[:-2]}},
    "not a string": {"format": 1, "keys": {"1": [SECRET]}},
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_file_is_refused_without_showing_its_secret(path, fault):
    write(path, MALFORMED[fault])

    with pytest.raises(Misconfigured, match=r"is malformed.*backup") as refusal:
        keys.load(path)

    assert SECRET[:16] not in "".join(traceback.format_exception(refusal.value))
    assert refusal.value.__context__ is None


def test_a_newer_format_asks_for_an_upgrade(path):
    write(path, {"format": 2, "keys": {"1": SECRET}})

    with pytest.raises(Misconfigured, match="Upgrade"):
        keys.load(path)


@pytest.mark.parametrize("use", [keys.create, keys.ensure, keys.load, keys.rotate])
def test_a_file_inside_the_project_is_refused(project, monkeypatch, use):
    monkeypatch.chdir(project / "src")

    with pytest.raises(Misconfigured, match="inside the project's folder"):
        use(Path("../keys.json"))

    assert not (project / "keys.json").exists()


def test_the_main_scripts_project_counts_and_a_symlink_does_not_hide_it(
    project, tmp_path, monkeypatch
):
    keys.create(project / "keys.json")
    (tmp_path / "link.json").symlink_to(project / "keys.json")
    script = str(project / "src" / "main.py")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", script, raising=False)

    with pytest.raises(Misconfigured, match="inside the project's folder"):
        keys.load(tmp_path / "link.json")


def test_a_home_folder_under_git_is_not_a_project(path, monkeypatch):
    (path.parent / ".git").mkdir(parents=True)
    monkeypatch.chdir(path.parent)
    with pytest.raises(Misconfigured, match="inside the project's folder"):
        keys.create(path)

    monkeypatch.setenv("HOME", str(path.parent))
    keys.create(path)

    assert list(keys.load(path)) == [1]


def test_settings_are_absolute_and_empty_means_unset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    for name in ("ONCEWARD_HOME", "ONCEWARD_KEY_FILE", "ONCEWARD_DATABASE_URL"):
        monkeypatch.setenv(name, "")
    assert settings.database_url() is None
    assert settings.home().name == "onceward"
    assert settings.home().is_relative_to(tmp_path)

    monkeypatch.setenv("ONCEWARD_HOME", "here")
    assert settings.key_path() == tmp_path / "here" / "keys.json"

    monkeypatch.setenv("ONCEWARD_KEY_FILE", "~/mine.json")
    assert settings.key_path() == tmp_path / "mine.json"
