"""The TypeScript package as a user has it, a site for it, and a provider that counts effects."""

import asyncio
import fcntl
import json
import os
import shlex
import shutil
import subprocess
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.commands import ONCEWARD
from support.programs import need
from support.scripted_http import serving

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "clients" / "typescript"
TSC = SOURCE / "node_modules" / ".bin" / "tsc"
QUIETLY = ["--no-audit", "--no-fund", "--no-update-notifier", "--no-package-lock"]
# The frameworks and types of a user's own project.
PEERS = ["ai", "@openai", "@types", "zod"]

PRELUDE = """
import assert from "node:assert/strict";
import { setTimeout as pause } from "node:timers/promises";
import * as ow from "onceward";
const { App, ABSENT, PENDING, SHARED, current, tenant } = ow;
const NAME = process.env.APP_NAME;
async function post(kind, body, headers = {}) {
  const options = { method: "POST", body: JSON.stringify(body), headers };
  const reply = await fetch(`${process.env.PROVIDER_URL}/${kind}`, options);
  return (await reply.json()).id;
}
async function find(reference) {
  const reply = await fetch(`${process.env.PROVIDER_URL}/${reference}`);
  return (await reply.json()).id ?? ABSENT;
}
const reference = () => ({ Reference: current().effectId });
const failure = (promise) => promise.then((v) => assert.fail(`It gave ${v}.`), (error) => error);
async function until(condition) {
  while (!(await condition())) await pause(20);
}
const proceed = () => new Promise((go) => process.stdin.once("data", go).resume()).then(
  () => process.stdin.pause());
"""


def _run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(tmp_path_factory):
    """A folder outside the checkout, where the packed package is installed once for each run."""
    npm, base = need("npm"), tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    project, built = shared / "typescript", shared / "typescript-build"
    with (shared / "typescript.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (project / "ready").exists():
            return project
        if not TSC.exists():
            _run(npm, "install", "--ignore-scripts", *QUIETLY, cwd=SOURCE)
        shutil.rmtree(project, ignore_errors=True)
        project.mkdir()
        _run(TSC, "--outDir", built / "dist", cwd=SOURCE)
        shutil.copy(SOURCE / "package.json", built)
        tarball = _run(npm, "pack", "--ignore-scripts", "--silent", cwd=built).strip()
        (project / "package.json").write_text('{"type": "module"}')
        _run(npm, "install", "--offline", *QUIETLY, built / tarball, cwd=project)
        for name in PEERS:
            (project / "node_modules" / name).symlink_to(SOURCE / "node_modules" / name)
        (project / "ready").touch()
    return project


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    return install(tmp_path_factory)


def check_types(folder, *files, emit=False):
    """What the compiler says of a user's files, in strict mode."""
    options = ["--strict", "--module", "nodenext", "--types", "node", "--skipLibCheck"]
    command = [TSC, *options, *([] if emit else ["--noEmit"]), *files]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stdout), done
    return done.stdout


class Site:
    """`onceward dev`, on an embedded database of its own."""

    def __init__(self, home):
        own = {k: v for k, v in os.environ.items() if not k.startswith("ONCEWARD_")}
        self._environment = own | {"ONCEWARD_HOME": str(home)}
        self.settings, self.port, self._process = {}, 0, None

    def start(self):
        rights = ["--send-to", "desk", "--read", "desk"]
        self._process = subprocess.Popen(
            [ONCEWARD, "dev", "--port", str(self.port), *rights],
            env=self._environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(2):
            name, value = shlex.split(self._process.stdout.readline())[1].split("=", 1)
            self.settings[name] = value
        self.port = int(self.settings["ONCEWARD_URL"].rpartition(":")[2])

    def stop(self):
        self._process.terminate()
        self._process.communicate()

    def command(self, *arguments):
        """An operator's."""
        done = subprocess.run(
            [ONCEWARD, *arguments], env=self._environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done
        return done.stdout


@pytest.fixture(scope="session")
def dev_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.start()
    yield site
    site.stop()


class Provider:
    """Carries out each POST, but one Idempotency-Key only once. A GET finds one by its Reference.

    Each of `faults` befalls one request after it has landed: "lose" hangs up, and "hang" keeps
    the reply back until `release` is set.
    """

    def __init__(self):
        self.effects, self.requests, self.faults = [], 0, []
        self.release = threading.Event()
        self._ids, self._lock = {}, threading.Lock()

    def of(self, kind):
        return [body for one, body in self.effects if one == kind]

    def answer(self, request):
        name = request.path[1:]
        if request.method == "GET":
            return 200, {"id": self._ids.get(name)}
        key = request.headers["Idempotency-Key"]
        with self._lock:
            self.requests += 1
            if (id := self._ids.get(key)) is None:
                self.effects.append((name, json.loads(request.body)))
                id = f"{name}-{len(self.of(name))}"
                self._ids[key or request.headers["Reference"] or id] = id
            fault = self.faults.pop(0) if self.faults else None
        if fault == "hang":
            self.release.wait(60)
        return None if fault == "lose" else (200, {"id": id})


class Program:
    """A running Node program."""

    def __init__(self, process):
        self.process = process

    async def says(self, expected=None):
        line = await asyncio.wait_for(self.process.stdout.readline(), 60)
        if not line:
            pytest.fail((await self.process.stderr.read()).decode(), pytrace=False)
        said = line.decode().strip()
        assert expected in (None, said)
        return said

    def proceed(self):
        self.process.stdin.write(b"\n")

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    async def exits(self):
        """By itself and well. Gives the rest of its output."""
        self.process.stdin.close()
        output, errors = await asyncio.wait_for(self.process.communicate(), 60)
        self.errors = errors.decode()
        if self.process.returncode:
            pytest.fail(f"It exited with {self.process.returncode}:\n{self.errors}", pytrace=False)
        return output.decode().strip()


class Node:
    """Runs a test's programs, which share an app's `NAME` and a provider."""

    def __init__(self, folder, site, provider, provider_port):
        self.folder, self.site, self.provider = folder, site, provider
        self.program = need("node")
        self.programs = []
        self._environment = {
            "PATH": os.environ["PATH"],
            "APP_NAME": folder.name,
            "PROVIDER_URL": f"http://127.0.0.1:{provider_port}",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }

    def use_newest(self):
        self.program = os.environ.get("ONCEWARD_TEST_NODE", self.program)

    async def start(self, code, **environment):
        """`code` is a file, or the text of a module that has the `PRELUDE`."""
        if isinstance(code, str):
            text, code = PRELUDE + code, self.folder / f"program{len(self.programs)}.mjs"
            code.write_text(text)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = self._environment | self.site.settings | environment
        process = await asyncio.create_subprocess_exec(self.program, code, env=environment, **pipes)
        self.programs.append(Program(process))
        return self.programs[-1]

    async def run(self, code, **environment):
        return await (await self.start(code, **environment)).exits()


@contextmanager
def _providing():
    provider = Provider()
    with serving(provider.answer) as port:
        try:
            yield provider, port
        finally:
            provider.release.set()


@pytest.fixture
async def node(package, dev_site):
    (folder := package / f"shop-{uuid.uuid4().hex[:8]}").mkdir()
    with _providing() as (provider, port):
        node = Node(folder, dev_site, provider, port)
        yield node
        for program in node.programs:
            await program.kill()
