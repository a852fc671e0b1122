"""The embedded database, with real servers and real processes."""

import os
import pwd
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest
from support.programs import need

import onceward
from onceward._core.errors import Misconfigured
from onceward._ledger.embedded import Cluster, acquire, binaries, folders

only_as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch users")

USER = """
import pathlib, sys
from onceward._ledger.embedded import acquire
with acquire(pathlib.Path(sys.argv[1])) as share:
    print(share.url(), flush=True)
    sys.stdin.read()
"""

PASSER_BY = """
import pathlib, sys, psycopg
from onceward._ledger.embedded import acquire
for _ in range(5):
    with acquire(pathlib.Path(sys.argv[1])) as share, psycopg.connect(share.url()) as db:
        db.execute("select pg_advisory_xact_lock(1)")
        db.execute("create table if not exists visits ()")
        db.execute("insert into visits default values")
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def ask(url, sql):
    with psycopg.connect(url) as db:
        cursor = db.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def answers(url):
    with suppress(psycopg.OperationalError):
        return ask(url, "select true")
    return False


def postmaster(folder):
    return psutil.Process(int((folder / "data" / "postmaster.pid").read_text().split()[0]))


def processes(folder):
    """The server's processes and its keeper, if it has one."""
    server = postmaster(folder)
    keepers = [server.parent()] if str(folder) in server.parent().cmdline() else []
    return [*keepers, server, *server.children()]


def gone(some):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(alive, some))


def permissions(paths):
    return {path: (path.stat().st_mode, path.stat().st_uid, path.stat().st_gid) for path in paths}


def as_nobody():
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@pytest.fixture
def spawn():
    started = []

    def spawn(program, home, python=(sys.executable,), **options):
        process = subprocess.Popen(
            [*python, "-c", program, home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
        started.append(process)
        return process

    yield spawn
    for process in started:
        with process:
            process.kill()


def url_of(user):
    url = user.stdout.readline().strip()
    assert url, "the user did not get a share"
    return url


def leave(user):
    user.stdin.close()
    assert user.wait() == 0


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One database for the tests that need no new one. Each leaves it stopped."""
    return tmp_path_factory.mktemp("a home")


@pytest.fixture
def open_folder():
    """A folder that every user can enter, unlike pytest's own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name).resolve()


def test_the_server_is_durable_private_and_gone_after_the_last_release(home, monkeypatch):
    monkeypatch.setenv("PGPORT", "1")
    with acquire(home) as share:
        for setting in ("fsync", "synchronous_commit", "full_page_writes"):
            assert ask(share.url(), f"show {setting}") == "on"
        assert ask(share.url(), "show listen_addresses") == ""
        assert ask(share.url(), "show server_encoding") == "UTF8"
        assert ask(share.url(), "select current_user") == "onceward_owner"
        assert stat.S_IMODE((home / "postgres").stat().st_mode) == 0o700

        second = acquire(home)
        second.release()
        second.release()
        assert answers(share.url())
        everything = processes(home / "postgres")

    assert not answers(share.url())
    assert gone(everything[1:])
    until(lambda: gone(everything))


def test_processes_that_start_at_once_and_come_and_go_share_one_database(tmp_path, spawn):
    users = [spawn(PASSER_BY, tmp_path) for _ in range(6)]

    assert [user.wait() for user in users] == [0] * 6
    assert not Cluster(tmp_path / "postgres").is_running()
    with acquire(tmp_path) as share:
        assert ask(share.url(), "select count(*) from visits") == 30


def test_ctrl_c_spares_the_others_and_killing_the_last_user_stops_the_server(home, spawn):
    first = spawn(USER, home, stderr=subprocess.DEVNULL)
    url = url_of(first)
    last = spawn(USER, home)
    assert url_of(last) == url
    everything = processes(home / "postgres")

    with psycopg.connect(url, autocommit=True) as db:
        os.killpg(first.pid, signal.SIGINT)
        first.kill()
        first.wait()
        assert db.execute("select true").fetchone() == (True,)

    os.killpg(last.pid, signal.SIGKILL)
    until(lambda: gone(everything))


def test_a_user_killed_during_the_first_start_leaves_no_server(tmp_path, spawn):
    user = spawn(USER, tmp_path)
    cluster = Cluster(tmp_path / "postgres")
    until(lambda: (cluster.folder / "data.new").exists() or cluster.data.exists())

    os.killpg(user.pid, signal.SIGKILL)

    until(lambda: "database system is shut down" in cluster.log.read_text())
    assert not cluster.is_ready()


def test_a_crashed_server_comes_back_at_the_same_url(home):
    with acquire(home) as share:
        ask(share.url(), "create table before_crash as select 7")
        crashed = processes(home / "postgres")[1:]

        crashed[0].kill()

        until(lambda: gone(crashed) and answers(share.url()))
        assert ask(share.url(), "table before_crash") == 7


@pytest.mark.parametrize("successor", [False, True])
def test_a_server_whose_keeper_was_killed_is_still_stopped(home, spawn, successor):
    with acquire(home) as share:
        keeper, *server = processes(home / "postgres")
        keeper.kill()
        until(lambda: gone([keeper]))
        if successor:
            user = spawn(USER, home)
            assert url_of(user) == share.url()

    if successor:
        user.kill()
    until(lambda: gone(server))


def test_removing_the_home_stops_the_server_and_makes_no_empty_one(tmp_path):
    with acquire(tmp_path / "home"):
        everything = processes(tmp_path / "home" / "postgres")

        (tmp_path / "home").rename(tmp_path / "trash")
        until(lambda: shutil.rmtree(tmp_path / "trash", ignore_errors=True) or gone(everything))

    assert not (tmp_path / "home").exists()


def test_a_long_and_odd_path_under_a_private_folder_works_and_opens_nothing(tmp_path):
    home = tmp_path.joinpath("it's a, b & 100% é", *["long " * 40] * 4)
    home.mkdir(parents=True)
    tmp_path.chmod(0o700)
    outside = [home, *home.parents]
    before = permissions(outside), pwd.getpwall()

    with acquire(home) as share:
        ask(share.url(), "create table kept as select 7")
    with acquire(home):
        assert ask(share.url(), "table kept") == 7

    assert (permissions(outside), pwd.getpwall()) == before
    assert (home / "postgres" / "data" / "PG_VERSION").exists()
    assert not folders.short_name(home / "postgres").is_symlink()


def test_a_cluster_recovers_from_half_an_initdb_and_from_kills(tmp_path):
    (tmp_path / "data.new").mkdir()
    (tmp_path / "data.new" / "PG_VERSION").write_text("15\n")

    with Cluster(tmp_path, {"port": "6001", "work_mem": "5MB"}) as cluster:
        assert ask(cluster.url(), "show work_mem") == "5MB"
        assert cluster.socket_path.is_socket()
        ask(cluster.url(), "create table rounds ()")
        for done in range(1, 6):
            ask(cluster.url(), "insert into rounds default values")
            server = processes(tmp_path)

            (cluster if done % 2 else Cluster(tmp_path)).kill()
            until(lambda server=server: gone(server))
            cluster.start()

            assert ask(cluster.url(), "select count(*) from rounds") == done
    assert cluster.log.read_text().count("not properly shut down") == 5


def test_a_stale_pid_neither_blocks_a_start_nor_gets_a_stranger_killed(home, spawn):
    stranger = spawn("input()", home)
    with Cluster(home / "postgres") as cluster:
        cluster.kill()
        pid_file = cluster.data / "postmaster.pid"
        pid_file.write_text(f"{stranger.pid}\n" + pid_file.read_text().partition("\n")[2])

        cluster.kill()
        cluster.start()

        assert answers(cluster.url())
    assert stranger.poll() is None


def test_a_server_that_cannot_start_says_why(home):
    with pytest.raises(Misconfigured, match="no_such_setting"):
        Cluster(home / "postgres", {"no_such_setting": "1"}).start()


def test_the_extras_binaries_work_from_a_private_folder(tmp_path, monkeypatch):
    package = next(binaries.bundled()).parents[1]
    private = tmp_path / "site packages"
    private.mkdir(mode=0o700)
    for folder in package.parent.glob(f"{package.name}*"):
        shutil.copytree(folder, private / folder.name, ignore=shutil.ignore_patterns("include"))
    monkeypatch.syspath_prepend(private)
    monkeypatch.setattr(binaries, "installed", lambda: iter(()))

    with Cluster(tmp_path / "cluster") as cluster:
        assert cluster.bindir.is_relative_to(private)
        assert ask(cluster.url(), "show fsync") == "on"
        ask(cluster.url(), "do $$ begin perform 1; end $$")

    assert package.name not in sys.modules
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


def test_without_binaries_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "installed", lambda: iter(()))
    monkeypatch.setattr(binaries, "bundled", lambda: iter(()))

    with pytest.raises(Misconfigured, match="`embedded` extra"):
        Cluster(tmp_path).start()


def test_data_of_a_version_that_is_not_installed_is_refused(tmp_path):
    (tmp_path / "postgres" / "data").mkdir(parents=True)
    (tmp_path / "postgres" / "data" / "PG_VERSION").write_text("99\n")

    with pytest.raises(Misconfigured, match="Install PostgreSQL 99"):
        acquire(tmp_path)


def test_a_home_that_cannot_be_made_names_the_setting(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(Misconfigured, match="ONCEWARD_HOME"):
        acquire(tmp_path / "file")


@only_as_root
def test_a_normal_user_runs_it_too(open_folder, spawn):
    # Root's interpreter and packages may be out of a normal user's reach.
    python = need("/usr/bin/python3")
    for package in (onceward, psutil):
        shutil.copytree(Path(package.__file__).parent, open_folder / package.__name__)
    (open_folder / "onceward" / "__init__.py").write_text("")
    home = open_folder / "a home"
    home.mkdir()
    os.chown(home, as_nobody()["user"], -1)

    user = spawn(USER, home, [python], cwd=open_folder, env={"PATH": os.defpath}, **as_nobody())

    assert answers(url_of(user))
    everything = processes(home / "postgres")
    assert {process.uids().real for process in everything} == {as_nobody()["user"]}
    with pytest.raises(Misconfigured, match="Run as its owner"):
        acquire(home)
    leave(user)
    until(lambda: gone(everything))


@only_as_root
def test_in_a_container_root_runs_it_out_of_reach_of_nobodys_other_processes(open_folder, spawn):
    like_docker = [need("setpriv"), "--bounding-set=-dac_read_search,-sys_admin,-sys_ptrace"]
    user = spawn(USER, open_folder, [*like_docker, sys.executable])
    assert answers(url_of(user))
    cluster = Cluster(open_folder / "postgres")

    def nobody_finds(path):
        return subprocess.run(["test", "-e", path], **as_nobody()).returncode == 0

    assert nobody_finds(cluster.folder)
    assert not nobody_finds(cluster.socket_path)
    assert not nobody_finds(cluster.data / "PG_VERSION")
    assert not nobody_finds(f"/proc/{postmaster(cluster.folder).pid}/cwd/PG_VERSION")
    leave(user)
    assert not cluster.is_running()


@only_as_root
def test_root_without_the_capabilities_is_told_what_to_do(tmp_path, spawn):
    stripped = [need("setpriv"), "--bounding-set=-dac_read_search,-dac_override", sys.executable]
    user = spawn(USER, tmp_path, stripped, stderr=subprocess.PIPE)

    assert "Run as a normal user" in user.communicate()[1]
