"""The how-to pages for gunicorn and Celery, whose processes fork and come and go."""

import asyncio
import contextlib
import os
import signal

import httpx
import psutil
import psycopg
import pytest
from support import howtos
from support.running import running
from support.waiting import until

import onceward as ow

PROVIDER = """
import os, signal, sys, time
from pathlib import Path

def note(line):
    with open("acts", "a") as file:
        file.write(line + "\\n")

def charge(order):
    note(f"charge {order}")
    while order == "slow" and not sys.modules[MODULE].app.why_not_ready():
        time.sleep(0.02)  # until its process is stopping
    return f"receipt {order}"

def file(order, receipt):
    if not Path("crashed").exists():
        Path("crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    note(f"file {receipt}")
"""
BACKGROUND = """
@app.workflow
def background():
    charge("slow")
"""
SITE = f"""
import web
from web import app, charge
{BACKGROUND}
def application(environ, start_response):
    if environ["PATH_INFO"] == "/start":
        background.start()
    return web.application(environ, start_response)
"""
JOBS = f"""
from tasks import app, bill, celery, charge
{BACKGROUND}
@celery.task
def start():
    background.start()
"""
CELERY_CONFIG = """
broker_url = "sqla+postgresql+psycopg://"
broker_transport_options = {{"connect_args": {!r}}}
worker_enable_remote_control, worker_lost_wait = False, 0.1
"""
CHILD = f"""
import multiprocessing, pathlib, time
from web import app, charge
{BACKGROUND}
def child():
    background.start()
    while not pathlib.Path("acts").exists():
        time.sleep(0.02)

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
"""


def save(page, folder, module, files):
    howtos.save(page, folder, {"provider.py": f"MODULE = {module!r}{PROVIDER}"} | files)


def acts(folder):
    return (folder / "acts").read_text().splitlines() if (folder / "acts").exists() else []


@contextlib.contextmanager
def serving(ledger, folder, *line, **env):
    with running(ledger, folder, "-m", *line, **env) as server:
        try:
            yield server
        finally:
            if server.poll() is None:
                for child in psutil.Process(server.pid).children():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(child.pid, signal.SIGKILL)


async def require_recorded(order):
    """A call that its process had cut off would be held."""
    async with ow.App("shop") as app:

        @app.tool(key="order")
        def charge(order: str) -> str:
            return "sent again"

        assert await asyncio.to_thread(charge, order) == f"receipt {order}"


@pytest.mark.parametrize("options", ["--threads 4", "--preload"])
async def test_gunicorn(ledger, tmp_path, options):
    config = "def post_worker_init(worker): worker.log.info('Is up')"
    save("gunicorn", tmp_path, "web", {"site_of_test.py": SITE, "gunicorn.conf.py": config})
    line = f"gunicorn --no-control-socket --bind 127.0.0.1:0 --workers 2 {options}".split()
    with serving(ledger, tmp_path, *line, "site_of_test:application") as server:
        url = (await server.says(r"Listening at: (\S+)"))[1]
        await until(lambda: server.output.count("Is up") == 2)  # or one could miss its signal
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            replies = await asyncio.gather(*(http.post(f"/{order}") for order in "787878"))
            assert [reply.text for reply in replies] == ["receipt 7", "receipt 8"] * 3
            await http.post("/start")
        await until(lambda: "charge slow" in acts(tmp_path))
        server.terminate()
        assert await server.ends() == 0, server.output

    await require_recorded("slow")
    assert sorted(acts(tmp_path)) == [f"charge {order}" for order in ("7", "8", "slow", "start")]


async def test_celery_redelivers_a_task_and_lets_a_call_end(ledger, tmp_path):
    config = CELERY_CONFIG.format(psycopg.conninfo.conninfo_to_dict(ledger.owner_url))
    save("celery", tmp_path, "tasks", {"celeryconfig.py": config, "jobs.py": JOBS})
    with running(ledger, tmp_path, "-c", "import jobs; jobs.bill.delay('7')") as sender:
        assert await sender.ends() == 0, sender.output
    line = ["celery", "--app", "jobs:celery", "worker", "--concurrency", "1", "--without-heartbeat"]
    with serving(ledger, tmp_path, *line) as server:
        await until(lambda: "file receipt 7" in acts(tmp_path), 60)
        with running(ledger, tmp_path, "-c", "import jobs; jobs.start.delay()") as sender:
            assert await sender.ends() == 0, sender.output
        await until(lambda: "charge slow" in acts(tmp_path))
        server.terminate()
        assert await server.ends() == 0, server.output

    await require_recorded("slow")
    assert "WorkerLostError" in server.output
    assert acts(tmp_path) == ["charge 7", "file receipt 7", "charge slow"]


async def test_a_child_of_multiprocessing_lets_a_call_end(ledger, tmp_path):
    save("gunicorn", tmp_path, "web", {})
    with running(ledger, tmp_path, "-c", CHILD) as parent:
        assert await parent.ends() == 0, parent.output

    await require_recorded("slow")
    assert acts(tmp_path) == ["charge slow"]
