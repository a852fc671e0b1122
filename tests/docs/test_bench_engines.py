"""The comparison with other engines: that it runs, and that its judge can find fault."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.engines import scenario, trial
from bench.engines.contenders import CONTENDERS, ONCEWARD
from bench.engines.judge import judge, misses
from onceward._lab.chaos.plan import Call, Records
from onceward._lab.chaos.provider import Provider, Request

CLEAN = {"A1": 0, "A2": 0, "A4": 0}
SEED = 5  # its faults spare each first reservation, so the kill meets one that took effect


@pytest.mark.slow
def test_a_kill_repeats_a_black_box_call_unless_its_intent_was_recorded(cluster):
    names = ("Onceward", "DBOS, as advised", "LangGraph, careful")
    chosen = [contender for contender in CONTENDERS if contender.name in names]
    with ThreadPoolExecutor() as pool:
        trials = list(pool.map(lambda c: trial.run(cluster, c, each=2, kills=1, seed=SEED), chosen))
    ours, advised, careful = map(judge, trials)

    for tried in trials:
        assert len({call.pid for call in tried.records.calls}) == 2
    assert advised["blackbox"].anomalies["A1"] >= 1
    assert advised["deduplicating"].anomalies == CLEAN
    for rows in (ours, careful):
        assert [row.anomalies for row in rows.values()] == [CLEAN] * 4
        assert rows.pop("blackbox").held >= 1
        assert [(row.committed, row.aborted) for row in rows.values()] == [(1, 1)] * 3


def test_each_anomaly_is_counted_against_its_workflow_and_is_a_miss_only_for_onceward():
    provider, calls = Provider(scenario.plan(0).terms), []

    def send(order, action, undoes=None):
        request = Request(f"blackbox_{action}", f"{order}.{action}", order, undoes)
        now = float(len(calls))
        calls.append(Call("send", request.tool, request.id, order, 1, now, ended=now + 0.5))
        return provider.send(now, request).receipt

    for action in ("reserve", "reserve", "charge", "charge", "email"):
        send("blackbox-0", action)
    send("blackbox-1", "reserve")
    send("blackbox-2", "reserve")
    send("blackbox-3", "release", undoes=send("blackbox-3", "reserve"))
    send("blackbox-4", "reserve")
    ends = ("committed", "committed", "aborted", "aborted", "held")
    outcomes = {f"blackbox-{number}": end for number, end in enumerate(ends)}
    killed = {1: calls[-1].arrived + 0.25}

    rows = judge(trial.Trial(outcomes, killed, Records(provider.events, calls, {}, 0.0), 0.0))

    assert rows["blackbox"].anomalies == {"A1": 1, "A2": 1, "A4": 1}
    assert rows["blackbox"].killed == 1
    assert rows["lookup"].anomalies == CLEAN
    assert len(list(misses(ONCEWARD, rows))) == 4
    assert list(misses(CONTENDERS[1], rows)) == ["DBOS, as advised: no fault hit a send"]
