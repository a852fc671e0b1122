"""A child process cannot join its parent's workflow: it is refused, and never left hanging."""

import contextvars
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import offspring
from support.offspring import app, call

import onceward as ow

pytestmark = pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")

PATIENCE = 60
methods = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


@pytest.fixture
def records(ledger, tmp_path, monkeypatch):
    path = tmp_path / "records"
    path.touch()
    monkeypatch.setenv("RECORDS", str(path))
    with app:
        yield lambda: path.read_text().split()


def in_process(method, name, order):
    context = multiprocessing.get_context(method)
    answers = context.Queue()
    child = context.Process(target=offspring.report, args=(answers, name, order, dict(os.environ)))
    child.start()
    try:
        return answers.get(timeout=PATIENCE)
    finally:
        child.kill()
        child.join()


@methods
def test_a_child_is_refused_inside_a_workflow_and_works_outside(records, method):
    with app.begin("chat"):
        refusal = in_process(method, "charge", "inside")
    assert isinstance(refusal, ow.Invalid)
    assert "charge was called in a child process of the workflow chat" in str(refusal)
    assert in_process(method, "charge", "outside") != os.getpid()
    assert records() == ["outside"]


def test_reads_and_steps_are_refused_too_also_in_a_child_of_a_step(records):
    step = app.step(name="spread")(lambda: repr(in_process("fork", "balance", "7")))
    with app.begin("chat"):
        answers = [repr(in_process("fork", name, "7")) for name in ("balance", "draft")]
        answers.append(step())
    assert all(answer.startswith("Invalid(") and "child process" in answer for answer in answers)


@methods
@pytest.mark.parametrize("kind", ["executor", "pool"])
def test_a_pools_job_belongs_to_whoever_gives_it(records, method, kind):
    context = multiprocessing.get_context(method)

    def charge(order):
        given = ("charge", order, dict(os.environ))
        if kind == "pool":
            return pool.apply_async(call, given).get(PATIENCE)
        return pool.submit(call, *given).result(PATIENCE)

    with app.begin("first"):
        pool = context.Pool(1) if kind == "pool" else ProcessPoolExecutor(1, context)
        with pytest.raises(ow.Invalid, match="child process of the workflow first"):
            charge("first")
    with pool:
        assert charge("bare") != os.getpid()
        with app.begin("second"), pytest.raises(ow.Invalid, match="of the workflow second"):
            charge("second")
    assert records() == ["bare"]


@methods
def test_a_carried_variable_goes_with_a_job_and_does_not_stay(method):
    def as_team():
        offspring.team.set("acme")
        return pool.submit(offspring.current_team).result(PATIENCE)

    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert contextvars.copy_context().run(as_team) == "acme"
        assert pool.submit(offspring.current_team).result(PATIENCE) is None


def test_a_tools_child_knows_the_effect_id(ledger):
    with ow.App("shop") as own, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:

        @own.tool
        def render() -> list:
            return [ow.current().effect_id, pool.submit(offspring.effect_id).result(PATIENCE)]

        ours, theirs = render()
    assert ours == theirs


def test_a_forked_child_that_leaves_its_parents_block_commits_nothing(records):
    child, status = None, 1
    try:
        with app.begin("chat"):
            if child := os.fork():
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                offspring.charge("7")
    except ow.Invalid as error:
        status = 0 if "was forked" in str(error) else 2
    finally:
        if child == 0:
            os._exit(status)
    assert (status, records()) == (0, ["7"])


def test_a_fork_while_another_thread_starts_the_app_does_not_hang(ledger, tmp_path, monkeypatch):
    monkeypatch.setenv("RECORDS", str(tmp_path / "records"))
    locked, forked = threading.Event(), threading.Event()

    def starting():
        with app._lock:
            locked.set()
            forked.wait(PATIENCE)

    (thread := threading.Thread(target=starting)).start()
    locked.wait(PATIENCE)
    try:
        assert in_process("fork", "charge", "7") != os.getpid()
    finally:
        forked.set()
        thread.join()
    assert (tmp_path / "records").read_text() == "7\n"
