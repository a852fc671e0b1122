"""A re-run finds the files as they were, and a part that is discarded takes its changes along."""

import asyncio
import contextlib
import functools
import os
import random
import sys
from collections import Counter

import pytest
from support.folders import POEM, append, contents, edit, freed, kept, sh
from support.shop import held
from support.waiting import reaches, until

import onceward as ow


class Faults:
    """Has a function meet a bug at each of these places once, so that it is run again."""

    def __init__(self, *places):
        self.left, self.calls = list(places), Counter()

    def at(self, place):
        if place in self.left:
            self.left.remove(place)
            raise KeyError(place)


async def to_its_end(app, job):
    return await reaches(app, await job.start(), "committed", "aborted")


async def test_each_rerun_sees_what_the_first_run_saw(app, folder):
    faults, seen = Faults(1, 2, 3), set()

    @app.step
    async def think(path: str, n: int) -> None:
        faults.calls["think"] += 1
        append(f"{path}/log", f"step {n}\n")

    @app.tool
    async def act(path: str) -> None:
        faults.calls["act"] += 1
        append(f"{path}/log", "tool\n")

    @app.workflow
    async def job():
        work = await app.workspace(folder)
        log, path = work.path / "log", str(work.path)
        for place in (1, 2, 3):
            append(log, "code\n")
            await (act(path) if place == 2 else think(path, place))
            seen.add((place, log.read_text(), (work.path / "junk").exists()))
            if place in faults.left:
                (work.path / "junk").touch()
            faults.at(place)

    assert (await to_its_end(app, job)).state == "committed"
    assert (folder / "log").read_text() == "code\nstep 1\ncode\ntool\ncode\nstep 3\n"
    assert len(seen) == 3 and faults.calls == {"think": 2, "act": 1}
    assert not (folder / "junk").exists()


async def test_what_a_tool_did_to_the_files_outlasts_its_hold(app, folder):
    @app.tool(wait=0.1)
    async def act(path: str) -> None:
        append(f"{path}/log", "tool\n")
        raise ConnectionError

    @app.workflow(key="n")
    async def job(n: int):
        work = await app.workspace(folder)
        append(work.path / "log", "before\n")
        await act(str(work.path))
        append(work.path / "log", "after\n")

    hold = await held(job(1))
    await held(job(1))
    await app.resolve(hold.effect_id, happened=True, by="operator")
    await reaches(app, "job:1", "committed")
    assert (folder / "log").read_text() == "before\ntool\nafter\n"


async def test_concurrent_steps_and_one_that_a_deploy_adds_all_keep_their_changes(app, folder):
    faults, runs, last = Faults("first", "second"), [], asyncio.Event()

    @app.step
    async def write(path: str, name: str) -> None:
        if name == "slow":
            await last.wait()
        append(f"{path}/{name}", name)
        last.set()

    @app.workflow
    async def job():
        path = str((await app.workspace(folder)).path)
        if runs:
            await write(path, "added")
        runs.append(1)
        await asyncio.gather(write(path, "slow"), write(path, "quick"))
        faults.at("first")
        faults.at("second")

    assert (await to_its_end(app, job)).state == "committed"
    assert all((folder / name).read_text() == name for name in ("added", "slow", "quick"))


@pytest.mark.parametrize(
    ("added", "ending"),
    [("step", "old code"), ("merge", "old code"), ("step", "a word"), ("tool", "a word")],
)
async def test_an_added_edit_that_a_replay_would_overwrite_holds(app, folder, added, ending):
    faults, code = Faults("deploy"), {"is_new": False}

    @app.step
    async def step(path: str, text: str) -> None:
        edit(path, 5, text)

    @app.tool
    async def tool(path: str, text: str) -> None:
        edit(path, 5, text)

    @app.workflow(key="n")
    async def job(n: int):
        work = await app.workspace(folder)
        if code["is_new"] and added == "merge":
            await work.merge()
        elif code["is_new"]:
            await (step if added == "step" else tool)(str(work.path), "added")
        with contextlib.suppress(ow.Held):
            await step(str(work.path), "recorded")
        if faults.left:
            code["is_new"] = True
            if added == "merge":
                edit(folder, 5, "a person's")
        faults.at("deploy")

    await held(job(1))
    for _ in range(2):
        hold = await held(job(1))
        assert hold.kind == "diverged" and "poem.txt" in hold.reason
    assert "recorded" not in (folder / "poem.txt").read_text()
    if ending == "old code":
        code["is_new"] = False
    else:
        await app.go_on("job:1", by="operator")
    if (ending, added) == ("old code", "merge"):
        with pytest.raises(ow.Stale):
            await job(1)
    else:
        await job(1)
        assert "recorded" in (folder / "poem.txt").read_text()


async def test_steps_that_two_deploys_add_merge_with_what_is_replayed(app, folder):
    faults = Faults(0, 1)

    @app.step
    async def do(path: str, script: str) -> None:
        sh(script, path)

    @app.workflow
    async def job():
        version, path = 2 - len(faults.left), (await app.workspace(folder)).path
        append(path / "log", "code\n")
        if version >= 1:
            await do(str(path), "sed -i 's/^line 2$/added/' poem.txt")
        await do(str(path), "sed -i 's/^line 9$/old/' poem.txt; echo step >> log; touch scrap")
        if version >= 2:
            await do(str(path), "touch latest")
        if version >= 1:
            await do(str(path), "rm scrap")
        faults.at(version)

    assert (await to_its_end(app, job)).state == "committed"
    assert (folder / "poem.txt").read_text() == POEM.replace("line 2\n", "added\n").replace(
        "line 9", "old"
    )
    assert (folder / "log").read_text() == "code\nstep\n"
    assert (folder / "latest").exists() and not (folder / "scrap").exists()


async def test_an_added_step_outlasts_a_nested_workflow_that_is_given_up_after_it(app, folder):
    faults = Faults("deploy")

    @app.step
    async def add(path: str) -> None:
        append(f"{path}/added", "step")

    @app.workflow
    async def plan():
        ((await app.workspace(folder)).path / "plan").touch()
        faults.at("deploy")
        raise ValueError("no good")

    @app.workflow
    async def job():
        work = await app.workspace(folder)
        if not faults.left:
            await add(str(work.path))
        with contextlib.suppress(ow.Aborted):
            await plan()

    assert (await to_its_end(app, job)).state == "committed"
    assert (folder / "added").exists() and not (folder / "plan").exists()


async def test_a_step_that_is_added_to_a_branch_that_has_won_keeps_its_changes(app, folder):
    faults = Faults("deploy")

    @app.step
    async def write(path: str, name: str) -> None:
        append(f"{path}/{name}", name)

    @app.workflow
    async def job():
        work = await app.workspace(folder)

        async def branch():
            for name in ["first"] if faults.left else ["first", "added"]:
                await write(str(work.path), name)

        await app.speculate(branch, branch)
        faults.at("deploy")

    assert (await to_its_end(app, job)).state == "committed"
    assert (folder / "first").exists() and (folder / "added").exists()


async def test_newer_code_that_does_not_open_the_workspace_is_held_until_it_does(app, folder):
    faults, code = Faults("deploy"), {"opens": True}

    @app.step
    async def write() -> None:
        faults.calls["write"] += 1
        append(code["path"] / "log", "step\n")

    @app.workflow(key="n")
    async def job(n: int):
        code["path"] = (await app.workspace(folder)).path if code["opens"] else folder
        await write()
        code["opens"] = not faults.left and code["opens"]
        faults.at("deploy")

    await held(job(1))
    assert "no longer opens its workspace" in str(await held(job(1)))
    assert not (folder / "log").exists()
    code["opens"] = True
    await job(1)
    assert (folder / "log").read_text() == "step\n" and faults.calls == {"write": 1}


async def test_a_workspace_of_a_nested_workflow_that_is_gone_holds_nothing(app, folder):
    faults = Faults("deploy")

    @app.workflow
    async def nested():
        append((await app.workspace(folder)).path / "log", "nested\n")

    @app.workflow
    async def job():
        if faults.left:
            await nested()
        faults.at("deploy")

    assert (await to_its_end(app, job)).state == "committed"
    assert not (folder / "log").exists()


FIXES = {"minus": "a - b", "plus": "a + b", "times": "a * b"}


@pytest.mark.parametrize("again", [False, True], ids=["once", "run again"])
async def test_three_branches_try_fixes_and_only_the_winner_lands(app, folder, mail, mails, again):
    faults = Faults(*["end"] * again)
    (folder / "sums.py").write_text("def add(a, b):\n    return 0\n")
    (folder / "test_sums.py").write_text(
        "import unittest, sums\n"
        "class Sums(unittest.TestCase):\n"
        "    def test_add(self): self.assertEqual(sums.add(2, 3), 5)\n"
    )
    before = contents(folder)

    @app.workflow
    async def job():
        work = await app.workspace(folder)
        append(work.path / "log", "begun\n")

        @app.step
        async def passes(name: str) -> bool:
            (work.path / "sums.py").write_text(f"def add(a, b):\n    return {FIXES[name]}\n")
            words = sys.executable, "-B", "-m", "unittest", "-q"
            suite = await asyncio.create_subprocess_exec(*words, cwd=work.path)
            return await suite.wait() == 0

        async def attempt(name):
            append(work.path / "log", f"{name}\n")
            await mail.on_commit(name)
            return name, await passes(name)

        branches = (lambda name=name: attempt(name) for name in FIXES)
        await app.speculate(*branches, choose=lambda all: next(one for one in all if one[1]))
        append(work.path / "log", "ended\n")
        assert len(list(work.path.parent.parent.iterdir())) == 1
        faults.at("end")

    assert (await to_its_end(app, job)).state == "committed"
    assert (folder / "sums.py").read_text().endswith("a + b\n") and mails == ["plus"]
    assert (folder / "log").read_text() == "begun\nplus\nended\n"
    assert contents(folder).keys() - before.keys() == {"log"}
    await freed()


async def test_a_branch_that_writes_to_the_path_from_outside_lands_nothing(app, folder):
    @app.workflow(key="n")
    async def job(n: int):
        path = (await app.workspace(folder)).path
        await app.speculate(lambda: (path / "one").touch(), lambda: (path / "other").touch())

    assert "Read work.path inside each branch" in str(await held(job(1)))
    assert not (folder / "one").exists()


@pytest.mark.parametrize("ending", ["raises", "is cancelled"])
@pytest.mark.parametrize("opens", ["outside", "inside"])
async def test_a_nested_workflow_that_is_given_up_takes_its_changes_along(
    app, folder, ending, opens
):
    faults, begun = Faults(*["end"] * (ending == "raises")), asyncio.Event()

    @app.workflow
    async def plan(name: str):
        append((await app.workspace(folder)).path / "log", f"{name}\n")
        if name == "bad" and ending == "raises":
            raise ValueError("no good")
        if name == "bad":
            begun.set()
            await asyncio.Event().wait()

    @app.workflow
    async def job():
        if opens == "outside":
            await app.workspace(folder)
        first = asyncio.ensure_future(plan("bad"))
        if ending == "is cancelled":
            await begun.wait()
            first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        append((await app.workspace(folder)).path / "log", "between\n")
        await plan("good")
        faults.at("end")

    assert (await to_its_end(app, job)).state == "committed"
    assert (folder / "log").read_text() == "between\ngood\n"


async def test_one_that_fails_beside_another_holds_the_commit_for_good(app, folder):
    both = asyncio.Barrier(2)

    @app.workflow
    async def plan(name: str):
        ((await app.workspace(folder)).path / name).touch()
        if not (folder / "released").exists():
            await both.wait()
        if name == "bad":
            raise ValueError("no good")

    @app.workflow(key="n")
    async def job(n: int):
        await app.workspace(folder)
        await asyncio.gather(plan("bad"), plan("good"), return_exceptions=True)
        (folder / "released").touch()

    for _ in range(2):
        assert "cannot be told from" in str(await held(job(1)))
    assert not (folder / "bad").exists()


async def test_a_new_workflow_forks_from_any_snapshot(app, folder):
    @app.step
    async def draft(path: str, text: str) -> None:
        append(f"{path}/essay", text)

    with pytest.raises(ValueError):
        async with app.begin("first"):
            work = await app.workspace(folder, keep=600)
            for text in ("good ", "wrong turn"):
                await draft(str(work.path), text)
            raise ValueError("no good")
    await until(lambda: not work.path.exists())
    snapshots = await app.snapshots("first")
    assert [one.after for one in snapshots] == ["opened", "draft", "draft"]

    (folder / "later").touch()
    async with app.begin("second"):
        work = await app.workspace(folder, start=snapshots[1].id)
        await draft(str(work.path), "ending")
    assert (folder / "essay").read_text() == "good ending" and (folder / "later").exists()
    await until(lambda: len(kept()) == 1)

    async with app.begin("third"):
        for start, why in ((f"{'0' * 16}:1", "has no snapshot"), ("../x:1", "no id of a snapshot")):
            with pytest.raises(ow.Invalid, match=why):
                await app.workspace(folder, start=start)


async def test_after_a_power_cut_a_block_does_not_commit_files_that_were_lost(
    app, folder, monkeypatch
):
    before = contents(folder)
    async with app.begin("job") as turn:
        work = await app.workspace(folder)
        turn.suspend()
    poem = work.path / "poem.txt"
    times = poem.stat().st_atime_ns, poem.stat().st_mtime_ns
    poem.write_text("")
    os.utime(poem, ns=times)
    (work.path / "src" / "main.py").unlink()
    (work.path / "new").touch()
    monkeypatch.setattr("psutil.boot_time", lambda: 1.0)
    async with app.begin("job"):
        pass
    assert contents(folder, but=["new"]) == before and (folder / "new").exists()


def draw(dice, depth, is_branch=False):
    """A program: each instruction is a kind, a name, and the programs inside it."""
    kinds = ["code", "step", "failing step", "tool", "merge", *["bug", "hold"] * (not is_branch)]
    program = []
    for _ in range(dice.randint(1, 4)):
        kind = dice.choice(kinds + ["nested", "aborted", "speculate"] * bool(depth))
        count = {"nested": 1, "aborted": 1, "speculate": 2}.get(kind, 0)
        inner = [draw(dice, depth - 1, is_branch or count == 2) for _ in range(count)]
        program.append((kind, f"{kind} {dice.getrandbits(32)}\n", inner))
    return program


def log_of(program):
    """What stays of it. The last branch wins."""
    lines = (
        log_of(inner[-1]) if inner else name for kind, name, inner in program if kind != "aborted"
    )
    return "".join(lines)


@pytest.mark.parametrize("seeds", [range(10), range(10, 20)], ids=str)
async def test_a_random_program_leaves_the_same_files_however_often_it_is_run(app, tmp_path, seeds):
    struck = set()

    @app.step
    async def step(path: str, name: str) -> None:
        append(path, name)
        if name.startswith("failing"):
            raise ValueError(name)

    @app.tool(key="name", wait=0.01, pause_after=None)
    async def tool(path: str, name: str) -> None:
        append(path, name)
        if name.startswith("hold"):
            raise ConnectionError

    @tool.undo
    async def untool(result) -> None: ...

    @app.workflow
    async def nested(folder: str, program: list, fails: bool):
        await play(folder, program)
        if fails:
            raise ValueError("no good")

    async def play(folder, program):
        work = await app.workspace(folder)
        for kind, name, inner in program:
            log = str(work.path / "log")
            if kind in ("nested", "aborted"):
                with contextlib.suppress(ow.Aborted):
                    await nested(folder, inner[0], kind == "aborted")
            elif kind == "speculate":
                branches = (functools.partial(branch, folder, n, p) for n, p in enumerate(inner))
                await app.speculate(*branches, choose=max)
            elif kind in ("tool", "hold"):
                await tool(log, name)
            elif "step" in kind:
                with contextlib.suppress(ValueError):
                    await step(log, name)
            else:
                append(log, name)
                assert kind != "merge" or await work.merge() == []
                if kind == "bug" and name not in struck:
                    struck.add(name)
                    raise KeyError(name)

    async def branch(folder, number, program):
        await play(folder, program)
        return number

    @app.workflow(key="seed")
    async def job(seed: int):
        await play(str(tmp_path / str(seed)), draw(random.Random(seed), 2))
        if seed not in struck:
            struck.add(seed)
            raise KeyError(seed)

    async def through(seed):
        (folder := tmp_path / str(seed)).mkdir()
        (folder / "log").touch()
        while True:
            try:
                await job(seed)
                break
            except ow.Held as hold:
                assert hold.kind == "unknown" or "KeyError" in hold.reason
                if hold.kind == "unknown":
                    with contextlib.suppress(ow.Conflict):
                        await app.resolve(hold.effect_id, happened=True, by="operator")
        assert (folder / "log").read_text() == log_of(draw(random.Random(seed), 2)), seed

    for seed in seeds:
        await through(seed)
