"""`onceward chaos` finds nothing wrong with the runtime, and does find what is wrong elsewhere."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest

import onceward as ow
from onceward._cli import chaos
from onceward._lab.chaos import disk, hooks, judge, script, server, terms
from onceward._lab.chaos.bus.plan import UNWANTED
from onceward._lab.chaos.mishaps.plan import HARMLESS, Mishap
from onceward._lab.chaos.outcomes import BACKOFF, Truth
from onceward._lab.chaos.plan import (
    DOUBLED,
    KEY_EXPIRY,
    OUTAGE,
    OVERDUE,
    UNTIL_EXPIRY,
    Call,
    Plan,
    Records,
)
from onceward._lab.chaos.provider import Fault, Provider, Request, Terms
from onceward._lab.chaos.report import document
from onceward._lab.chaos.run import run
from onceward._lab.chaos.script import Blow

COMMAND = [sys.executable, "-m", "onceward", "chaos"]
HALF = {"fault": Fault.HALF_APPLIED}


@pytest.fixture
def scratch(monkeypatch):
    """The run's temporary folder. Its path is short, since the fork server's socket is in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def leftovers(scratch):
    processes = [
        process.info["cmdline"]
        for process in psutil.process_iter(["cmdline", "environ"])
        if str(scratch) in (process.info["environ"] or {}).get("ONCEWARD_KEY_FILE", "")
    ]
    images = (path.read_text() for path in Path("/sys/block").glob("loop*/loop/backing_file"))
    return [*scratch.iterdir(), *processes, *(i for i in images if i.startswith(str(scratch)))]


def seed_of(blow):
    return list(Blow).index(blow)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_fault_once_shows_no_anomaly_and_no_loss(scratch, monkeypatch):
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", f"postgresql:///theirs?host={scratch}")
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(scratch / "theirs.json"))
    # Six are enough, since the last of them also kills a worker.
    options = ["--only", "workflows", "--cycles", "6", "--json"]
    done = subprocess.run([*COMMAND, *options], capture_output=True, text=True)

    report = json.loads(done.stdout)
    assert (report["failures"], done.returncode) == ([], 0)
    anomalies = [*(f"A{n}" for n in range(1, 9)), "unasked_undo", "needless_hold"]
    assert report["anomalies"] == dict.fromkeys(anomalies, 0)
    assert report["anomalies_exercised"] == list(report["anomalies"])
    assert not any(report["violations"].values())
    assert all(scene["workflows"] for scene in report["scenes"].values())
    assert (report["cycles"], report["lost"], report["stuck"]) == (6, 0, 0)
    assert report["acknowledged"] > report["effects"] > report["workflows"] > 90
    spared = {fault for fault, numbers in report["faults"].items() if not numbers["injected"]}
    spared.discard(UNTIL_EXPIRY)  # another fault can keep the workers away for that long
    assert spared == ({Blow.POWER_CUT} if report["no_power_cuts_because"] else set())
    for kind, numbers in report["providers"].items():
        assert numbers["committed"]
        assert bool(numbers["held_as"]["unknown"]) == (kind == terms.BLACK_BOX)
    for how in (OVERDUE, DOUBLED):
        assert (
            report["broken_contracts"][how]["flagged"]
            == report["broken_contracts"][how]["listable"]
            > 0
        )
    assert report["hooks"]["half_applied"] > report["hooks"]["needed_a_person"] == 0
    assert report["hooks"]["disputes"] > report["hooks"]["needless_disputes"] == 0
    mishaps = report["mishaps"]
    assert all(numbers["struck"] for numbers in mishaps.values())
    assert [mishaps[name]["share_held"] for name in HARMLESS] == [0, 0, 0]
    assert all(mishaps[name]["held"] for name in (Mishap.NO_RESULT, Mishap.STEP_KILLS))
    assert all(report["deploys"].values())
    bus = report["bus"]
    assert not any(bus["violations"].values())
    for kind, numbers in bus["messages"].items():
        assert numbers["sent"] >= 6
        assert numbers["applied"] == (0 if kind in UNWANTED else numbers["sent"])
    assert all(bus["faults"].values())
    assert any(bus["handlers_struck"].values())
    assert leftovers(scratch) == []


def test_plain_retries_show_duplicates(scratch):
    report = run(1, seed_of(Blow.WORKER_KILLED), plain=True)

    assert report["anomalies"]["A1"] > 0
    (failure,) = report["failures"]
    assert failure["again"] == "onceward chaos --cycles 1 --seed 0"
    assert '"externalize"' in Path(failure["kept"], "history.jsonl").read_text()


def test_a_ledger_that_is_not_durable_loses_records_in_a_power_cut(scratch):
    if obstacle := disk.obstacle(scratch):
        pytest.skip(f"cannot cut the power: {obstacle}")
    report = run(1, seed_of(Blow.POWER_CUT), durable=False)

    assert report["power_cuts"] == 1
    assert report["lost"] > 0
    assert not report["ok"]


def test_an_interrupt_leaves_nothing_behind(scratch):
    options = ["--only", "workflows", "--jobs", "1", "--seed", str(seed_of(Blow.SEND_AFTER_FREEZE))]
    # A suite that runs in the background would pass on that SIGINT is to be ignored.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, *options], process_group=0, preexec_fn=heed) as command:
        try:
            frozen_worker(command.pid, lambda: command.poll() is not None)
        finally:
            os.killpg(command.pid, signal.SIGINT)

    assert command.returncode == 130
    assert leftovers(scratch) == []


def test_a_rig_that_is_killed_fails_its_cycle_and_leaves_nothing_behind(scratch):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, 1, seed_of(Blow.SEND_AFTER_FREEZE))
        rig = frozen_worker(os.getpid(), running.done).parent().parent()
        assert str(scratch) in rig.cmdline()[-1]
        sockets = Path(rig.environ()["TMPDIR"])
        rig.kill()
        (failure,) = running.result()["failures"]

    assert "could not be run to its end" in failure["problems"][0]
    assert not sockets.exists()
    deadline = time.monotonic() + 10  # the kernel frees a loop device in its own time
    while (left := leftovers(scratch)) != [Path(failure["kept"])]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def frozen_worker(ancestor, ended):
    while not ended():
        time.sleep(0.3)
        for process in psutil.Process(ancestor).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() == psutil.STATUS_STOPPED:
                    return process
    pytest.fail("The run ended before a worker froze.")


def test_the_power_is_cut_only_on_the_harness_image(tmp_path, monkeypatch):
    monkeypatch.setattr(disk.fcntl, "ioctl", ioctl := mock.Mock())
    monkeypatch.setattr(disk, "_run", command := mock.Mock())
    unmounted = disk.Disk(tmp_path / "disk.img", tmp_path / "data")

    with pytest.raises(RuntimeError, match="not on a loop device of its own"):
        unmounted.create(tmp_path)
    command.reset_mock()
    with pytest.raises(RuntimeError, match="not mounted"):
        unmounted.cut_power()
    unmounted.remove()
    unmounted._device = tmp_path.stat().st_dev + 1  # as if its mount had since gone
    for action in (unmounted.cut_power, unmounted.remove):
        with pytest.raises(RuntimeError, match="not mounted"):
            action()

    assert ioctl.mock_calls == command.mock_calls == []


async def test_the_errors_before_a_key_expires_are_not_an_outage():
    service = server._Service(Plan(0, {"renew": Terms(dedupes_for=60)}, expiring=("renew:7",)))
    body = {"request": Request("renew", "a", "7"), "pid": 1, "lands_by": None}
    for outage in (0, 0, 60):
        await service.outage(outage)
        await service.serve("send", body, asyncio.Future())

    assert (await service.records()).faults == {KEY_EXPIRY: 1, UNTIL_EXPIRY: 1, OUTAGE: 1}


def test_the_text_claims_nothing_of_anomalies_that_had_no_case(capsys):
    chaos._print_verdict(document(0, [], None, 0))

    text = capsys.readouterr().out
    assert "A4 0" in text
    assert "A5" not in next(line for line in text.splitlines() if line.startswith("Anomalies"))
    assert "Not exercised by this run: A5, A6, A7, A8, unasked_undo, needless_hold." in text


class Scene:
    """One order of one kind, with a provider and a status that the test makes up."""

    def __init__(self, kind, frozen=False, step="reserve"):
        self.order = script.Order("7", kind, "book", (step,), "", 0.0, (0,))
        self.tool = terms.tool(kind, step)
        plan = script.write(0, power_cuts=False).plan
        if step == terms.RENEW:
            plan = dataclasses.replace(plan, expiring=(self.order.operation(step),))
        self.script = script.Script(0, [self.order], plan, [], None, self.order)
        self.said = {"freezing": self.tool, "late reply": "done"} if frozen else {}
        self.provider, self.calls = Provider(terms.TERMS), []

    def send(self, id="a", fault=None, noted=None, **more):
        answer = self.provider.send(0, Request(self.tool, id, "7", **more), fault)
        self.calls.append(Call("send", self.tool, id, "7", 1, 0, fault=noted, status=answer.status))
        return self

    def status(self, state, hold=None, age=0):
        since = datetime.now(UTC) - timedelta(seconds=age)
        holds = (ow.Hold("a", hold, self.tool, "", "", (), since),) if hold else ()
        return ow.Status("book:7", state, holds=holds)

    def truth(self, frozen=()):
        records = Records(self.provider.events, self.calls, {}, 0)
        return Truth(self.script, records, self.said, frozen)

    def judged(self, state, hold=None, listed=False, ruled_out=False):
        attempt = {"event": "attempt", "at": 0, "tool": self.tool}
        attempts = [attempt | {"effect": call.id} for call in self.calls]
        ask = {"event": "ask", "at": 0, "workflow": "chaos:book:7", "effect": "a"}
        evidence = judge.Evidence({"book:7": self.status(state, hold)}, [ask, *attempts])
        evidence.log += [{"route_status": "listed", "effect_id": "a"}] * listed
        absent = {
            "event": "observe",
            "at": 0,
            "effect": "a",
            "outcome": "failed",
            "source": "records",
        }
        evidence.events += [absent] * ruled_out
        truth, result = self.truth(), judge.Result(0)
        judge.anomalies(result, truth, judge.history(truth, evidence, 0))
        judge.workflows(result, truth, evidence)
        hooks.judge(result, truth, evidence)
        return {name.rpartition("/")[2] for name in +result.counts}, bool(result.problems)


@pytest.mark.parametrize(
    ("kind", "sent", "state", "hold", "outcome", "fails"),
    [
        (terms.BLACK_BOX, {}, "held", "unknown", "unknown", False),
        (terms.BLACK_BOX, {}, "held", "stalled", "stuck", True),
        (terms.LOOKUP, {}, "held", "unknown", "stuck", True),
        (terms.LOOKUP, {}, "held", "disputed", "stuck", True),
        (terms.LOOKUP, {}, "held", "partial", "stuck", True),
        (terms.LOOKUP, HALF, "held", "partial", "half_applied", False),
        (terms.LOOKUP, HALF, "held", "unknown", "stuck", True),
        (terms.VOIDABLE, HALF, "held", "unknown", "stuck", True),
        (terms.DEDUPLICATING, HALF, "held", "unknown", "stuck", True),
        (terms.DEDUPLICATING, HALF, "held", "partial", "half_applied", False),
        (terms.LISTING, {}, "held", "unknown", "stuck", True),
        (terms.LISTING, HALF, "held", "unknown", "half_applied", False),
        (terms.LOOKUP_LISTING, HALF, "held", "partial", "stuck", True),
        (terms.BLACK_BOX, HALF, "held", "unknown", "unknown", False),
        (terms.BLACK_BOX, HALF, "held", "partial", "stuck", True),
        (terms.VOIDABLE, {}, "open", None, "stuck", True),
        (terms.VOIDABLE, {"fault": Fault.ERROR_BEFORE}, "aborted", None, "wrongly_aborted", True),
        (terms.VOIDABLE, {"declined": True}, "aborted", None, "refused", False),
        (terms.VOIDABLE, {"declined": True}, "residue", None, "wrongly_aborted", True),
    ],
)
def test_only_the_providers_records_excuse_a_workflow(kind, sent, state, hold, outcome, fails):
    counted, failed = Scene(kind).send(**sent).judged(state, hold)
    assert outcome in counted
    assert failed == fails


def test_a_black_box_is_half_applied_only_if_it_said_so():
    scene = Scene(terms.BLACK_BOX).send(**HALF)
    scene.calls[0].status = "partial"
    assert "half_applied" in scene.judged("held", "partial")[0]


@pytest.mark.parametrize("fault", [Fault.REPLY_LOST, Fault.REQUEST_LOST])
def test_a_key_must_have_expired_and_workers_must_outlast_it(fault):
    def seen(age, calm_for=60):
        now = time.monotonic()
        scene = Scene(terms.DEDUPLICATING, step=terms.RENEW)
        scene.provider.send(now - age, Request(scene.tool, "a", "7"), fault)
        about, truth = (scene.order, scene.status("held", "unknown", age)), scene.truth()
        return truth.outcome(*about), truth.may_yet_repeat(*about, now - calm_for)

    assert seen(terms.WAIT)[0] == "stuck"
    assert seen(terms.SHORT_WINDOW + 0.01) == ("key_expired", True)
    assert seen(terms.SHORT_WINDOW + BACKOFF + 0.01) == ("key_expired", False)
    assert seen(60, calm_for=0) == ("key_expired", True)


def test_an_expired_key_is_no_excuse_after_a_proof():
    scene = Scene(terms.DEDUPLICATING, step=terms.RENEW).send(fault=Fault.ERROR_AFTER)
    assert "key_expired" in scene.judged("held", "unknown")[0]
    assert "stuck" in scene.send().judged("held", "unknown")[0]


def test_a_broken_contract_explains_one_duplicate_and_no_more():
    scene = Scene(terms.LOOKUP).send(noted=OVERDUE, fault=Fault.ERROR_AFTER).send()
    counted, failed = scene.judged("committed")
    assert "duplicates" in counted
    assert not failed
    assert "A1" in scene.send().judged("committed")[0]


def test_a_duplicate_that_a_worker_saw_must_be_disputed():
    scene = Scene(terms.LOOKUP, frozen=True).send().send()
    assert scene.judged("committed")[1]
    counted, failed = scene.judged("held", "disputed")
    assert {"seen", "flagged"} <= counted
    assert not failed


def test_a_freeze_is_no_excuse_where_the_provider_can_void():
    assert "A1" in Scene(terms.VOIDABLE, frozen=True).send().send("b").judged("committed")[0]


@pytest.mark.parametrize(
    "frozen, pid, fails", [([1], 2, False), ([1], 1, True), ([2], 2, True), ([], 2, True)]
)
def test_only_its_senders_freeze_excuses_a_dispute_over_a_completed_batch(frozen, pid, fails):
    scene = Scene(terms.LOOKUP_LISTING, step=terms.BATCH).send(**HALF)
    scene.calls[0].status = "partial"
    scene.calls.append(dataclasses.replace(scene.calls[0], pid=pid, status="done"))
    assert (
        scene.truth(frozen).outcome(scene.order, scene.status("held", "disputed")) == "stuck"
    ) == fails


def delivered_twice(kind):
    scene = Scene(kind).send()
    scene.calls[0].doubled = True
    scene.provider.send(0, Request(scene.tool, "a", "7"))
    return scene


@pytest.mark.parametrize("kind", terms.CAN_LIST)
def test_a_duplicate_that_the_provider_lists_must_be_disputed(kind):
    overdue = Scene(kind).send(noted=OVERDUE, fault=Fault.ERROR_AFTER).send()
    for scene in (overdue, delivered_twice(kind)):
        counted, failed = scene.judged("committed")
        assert failed and "listable" in counted and "flagged" not in counted
        counted, failed = scene.judged("held", "disputed", listed=True)
        assert not failed and {"listable", "flagged", "disputes"} <= counted


def test_a_duplicate_that_nobody_can_know_of_is_only_counted():
    counted, failed = delivered_twice(terms.LOOKUP).judged("committed")
    assert not failed and "duplicates" in counted and "listable" not in counted


def test_a_listings_dispute_needs_a_cause_in_the_providers_books():
    counted, failed = Scene(terms.LISTING).send().judged("committed", listed=True)
    assert failed and "needless_disputes" in counted

    overdue = Scene(terms.LISTING).send(noted=OVERDUE, fault=Fault.ERROR_AFTER)
    assert "needless_disputes" in overdue.judged("held", "disputed", listed=True)[0]
    assert not overdue.judged("held", "disputed", listed=True, ruled_out=True)[1]


@pytest.mark.parametrize("kind", terms.CAN_COMPLETE)
def test_a_batch_that_has_a_hook_must_be_completed_with_no_item_twice(kind):
    scene = Scene(kind, step=terms.BATCH).send(**HALF)
    counted, failed = scene.judged("held", "partial")
    assert failed and "needed_a_person" in counted

    counted, failed = scene.send(to=1, adds=(2, 3)).judged("committed")
    assert not failed and "half_applied" in counted
    assert "needed_a_person" in scene.judged("held", "partial")[0]
    assert "A1" in scene.send(to=1, adds=(3,)).judged("committed")[0]
