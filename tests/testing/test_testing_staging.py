"""`onceward.testing` on workflows that stage, reserve, nest, speculate, queue and need approval."""

import asyncio

import pytest
from support.trials import DAY, FAULTS, app, charge, ends, fails_in, provider, run

import onceward as ow

__all__ = ["app", "charge", "ends", "provider", "run"]  # fixtures


def steps(trials):
    return list(dict.fromkeys(trial.step for trial in trials[1:]))


@pytest.fixture
def declare(app, provider):
    """Declares a tool whose provider deduplicates."""

    def declare(name, **options):
        @app.tool(name=name, key="order", dedupes_for=DAY, **options)
        async def send(order: str, cents: int = 0) -> str:
            return provider.once(f"{name} {cents or order}")

        return send

    return declare


@pytest.fixture
def reserve(declare, provider):
    reserve = declare("reserve", expires_in=900)
    reserve.confirm(dedupes_for=DAY)(lambda result, order: provider.once(f"confirm {order}"))

    @reserve.cancel(dedupes_for=DAY)
    def cancel(result, order):
        provider.once(f"cancel {order}")

    cancel.verify(lambda result, order: f"cancel {order}" in provider.effects)
    return reserve


@pytest.fixture
def trip(app, declare, reserve):
    buy = declare("buy")
    buy.quote(lambda order: 900)

    @app.workflow(key="order", require=["speculation-safe"])
    async def trip(order: str, budget: int) -> int:
        await reserve(order)
        return await buy.on_commit(order)

    trip.check(lambda staged, budget: sum(item.quote or 0 for item in staged) <= budget)
    return trip


def test_a_confirm_is_a_step(run, trip, ends):
    trials = run(lambda: trip("7", 1000), ends("committed", "reserve 7", "buy 7", "confirm 7"))
    assert steps(trials) == ["reserve", "buy", "reserve.confirm"]
    assert {trial.result for trial in trials} == {900}


def test_a_veto_cancels_the_reservation_under_every_fault(run, trip, ends):
    trials = run(lambda: trip("7", 800), ends("aborted", "reserve 7", "cancel 7"))
    assert steps(trials) == ["reserve", "cancel"]


def test_skipped_time_lets_a_reservation_expire(app, provider, run, reserve, ends):
    @app.tool(settles_in=3600)
    async def slow() -> None:
        provider.do("slow")

    slow.lookup(lambda: ow.ABSENT)

    @app.workflow
    async def trip() -> None:
        await reserve("7")
        await slow.on_commit()

    def check(trial):
        assert (trial.state, trial.holds) == ("aborted", ())
        assert provider.effects == ["reserve 7", "cancel 7"]

    run(trip, check, only="request_lost:slow")


def test_an_undo_that_cannot_be_verified_comes_to_rest_held(app, run, declare):
    post = declare("post")
    post.undo(name="unpost")(lambda result: None).verify(lambda result: 1 / 0)

    @app.workflow
    async def regret() -> None:
        await post("7")
        raise ValueError("no")

    (trial,) = run(regret, lambda trial: None, only="clean")
    assert [hold.kind for hold in trial.holds] == ["unverified_undo"]


def test_a_scenario_that_rightly_sends_nothing_needs_only_clean(app, run, charge, ends):
    @app.workflow
    async def vetoed() -> None:
        await charge.on_commit("7")

    vetoed.check(lambda staged: False)

    with fails_in("clean", "sent no effect.*If that is what you are testing"):
        run(vetoed, ends("aborted"))
    run(vetoed, ends("aborted"), only="clean")


@pytest.mark.parametrize("block", [False, True])
def test_the_outermost_workflow_is_the_one_that_is_judged(app, run, charge, ends, block):
    @app.workflow(key="order")
    async def pay(order: str) -> str:
        return await charge(order)

    async def turn():
        async with app.begin("book:7"):
            await pay("7")

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await pay(order)

    trials = run(turn if block else lambda: book("7"), ends("committed", "charge"))
    assert [trial.status.id for trial in trials] == ["book:7"] * 5


def test_one_branch_wins_under_every_fault(app, provider, run, reserve):
    @app.workflow
    async def plan() -> str:
        return await app.speculate(lambda: reserve("a"), lambda: reserve("b"), choose=max)

    def check(trial):
        assert (trial.state, trial.result) == ("committed", "reserve b")
        assert sorted(provider.effects) == ["cancel a", "confirm b", "reserve a", "reserve b"]

    assert steps(run(plan, check)) == ["reserve", "reserve#2", "cancel", "reserve.confirm"]


def test_the_first_branch_to_return_wins_under_every_fault(app, provider, run, reserve):
    @app.workflow
    async def plan() -> str:
        return await app.speculate(lambda: reserve("a"), lambda: reserve("b"))

    def check(trial):
        winner = trial.result.split()[1]
        loser = {"a": "b", "b": "a"}[winner]
        assert [what for what in provider.effects if winner in what.split()] == [
            f"reserve {winner}",
            f"confirm {winner}",
        ]
        assert (f"reserve {loser}" in provider.effects) == (f"cancel {loser}" in provider.effects)

    run(plan, check)


def test_a_commit_waits_for_what_it_depends_on(app, provider, run, declare):
    announce = declare("announce")

    @app.tool
    async def mail() -> None:
        provider.do("mail")

    @app.workflow(key="order")
    async def first(order: str) -> None:
        await mail()

    @app.workflow
    async def second() -> None:
        await app.depend_on("first:7", wait=3600)
        await announce.on_commit("7")

    async def both():
        await first.start("7")
        await second()

    def check(trial):
        holds = {hold.kind: hold for hold in trial.holds}
        assert (sorted(holds), provider.effects) == (["dependency", "unknown"], ["mail"])
        trial.resolve(holds["unknown"].effect_id, happened=True)
        assert (trial.state, provider.effects) == ("committed", ["mail", "announce 7"])

    run(both, check, only="reply_lost:mail")


def test_rivals_for_a_resource_lose_no_update(app, provider, run):
    @app.tool(read_only=True, resource="counter")
    async def read() -> int:
        return len(provider.effects)

    @app.tool(key="name", dedupes_for=DAY, resource="counter")
    async def write(name: str, value: int) -> None:
        provider.once(value)

    @app.workflow(key="name")
    async def count(name: str) -> None:
        try:
            await write(name, await read() + 1)
        except ow.Stale:
            await write(name, await read() + 1)

    async def both():
        await asyncio.gather(count("a"), count("b"))

    async def check(trial):
        assert provider.effects == [1, 2]
        assert {(await app.status(f"count:{name}")).state for name in "ab"} == {"committed"}

    assert steps(run(both, check)) == ["write", "write#2"]


def test_a_queue_behind_a_black_box_goes_on_once_that_is_resolved(app, provider, run):
    @app.tool(key="name", resource="shelf")
    async def put(name: str) -> None:
        provider.do("put")

    @app.workflow(key="name")
    async def fill(name: str) -> None:
        await put(name)

    async def both():
        await asyncio.gather(fill("a"), fill("b"), return_exceptions=True)

    def check(trial):
        holds = {hold.kind: hold for hold in trial.holds}
        assert (sorted(holds), provider.effects) == (["resource", "unknown"], ["put"])
        trial.resolve(holds["unknown"].effect_id, happened=True)
        assert (trial.holds, provider.effects) == ((), ["put", "put"])

    for fault in ("reply_lost", "crash_after"):
        run(both, check, only=f"{fault}:put")


@pytest.mark.parametrize("form", ["call", "staged", "block", "bare"])
def test_what_an_approver_lets_out_is_a_step(app, run, declare, ends, form):
    pay = declare("pay", approval=True)

    @app.workflow
    async def settle() -> None:
        await (pay.on_commit if form == "staged" else pay)("7", 900)

    async def turn():
        async with app.begin("chat"):
            await pay("7", 900)

    def approver(hold):
        return app.approve(hold.effect_id, by="finance")

    scenario = {"block": turn, "bare": lambda: pay("7", 900)}.get(form, settle)
    trials = run(scenario, ends("committed", "pay 900"), approver=approver)
    assert [trial.fault for trial in trials] == [None, *FAULTS]


def test_an_approver_corrects_one_effect_and_denies_another(app, provider, run, declare, ends):
    pay, tip = declare("pay", approval=True), declare("tip", approval=True)
    pay.undo(name="repay", dedupes_for=DAY)(lambda result, cents: provider.once(f"repay {cents}"))

    @app.workflow
    async def dine() -> None:
        await pay("7", 900)
        await tip.on_commit("7", 90)
        await tip.on_commit("8", 90)

    async def approver(hold):
        if hold.tool == "pay":
            await app.approve(hold.effect_id, by="finance", args={"cents": 800}, expires_in=600)
        else:
            await app.deny(hold.effect_id, by="finance")

    trials = run(dine, ends("aborted", "pay 800", "repay 800"), approver=approver)
    assert steps(trials) == ["pay", "repay"]


def test_a_missing_or_failing_approver_does_not_pass_silently(app, run, declare, ends):
    pay = declare("pay", approval=True)

    for approver in (None, lambda hold: None):
        with fails_in("clean", "waits for an approval"):
            run(lambda: pay("7"), print, approver=approver)
    run(lambda: pay("7"), ends("held"), only="clean")
    with pytest.raises(ow.Invalid, match="name of who"):
        run(lambda: pay("7"), print, approver=lambda hold: app.approve(hold.effect_id, by=""))
    with pytest.raises(ow.Invalid, match="function of a hold"):
        run(lambda: pay("7"), print, approver=True)
