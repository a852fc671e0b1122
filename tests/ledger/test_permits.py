"""A crash of the database lets no call past a limit."""

import json


def ask(ledger, epoch, number, **more):
    """Whether a worker that has no other permits is given this one."""
    about = {"app": "shop", "tool": "mail", "timeout": 30, "epoch": epoch, "below": number}
    request = json.dumps(about | {"kept": [], "news": [], "wanted": [[number, ""]]} | more)
    return ledger.sql(f"SELECT granted FROM onceward.permit('{request}')") == [([number],)]


def lease(ledger):
    opening = "INSERT INTO onceward.leases (expires_at) VALUES (now() + '1 hour') RETURNING epoch"
    return ledger.sql(opening)[0][0]


def slow_to_flush(ledger):
    ledger.sql("ALTER SYSTEM SET wal_writer_delay = '10s'")
    ledger.sql("SELECT pg_reload_conf()")
    return ledger


def test_a_permit_outlasts_a_crash_before_its_attempt_is_recorded(private_ledger):
    ledger = slow_to_flush(private_ledger)
    one, other = lease(ledger), lease(ledger)
    assert ask(ledger, one, 1, concurrency=1)
    ledger.cluster.kill()
    ledger.cluster.start()

    assert not ask(ledger, other, 1, concurrency=1)


def test_the_end_of_a_call_outlasts_a_crash(private_ledger):
    ledger = slow_to_flush(private_ledger)
    one, other = lease(ledger), lease(ledger)
    assert ask(ledger, one, 1, concurrency=1)
    assert not ask(ledger, one, 2, wanted=[], news=[[one, 1, False, None]])
    ledger.cluster.kill()
    ledger.cluster.start()

    assert ask(ledger, other, 1, concurrency=1)


def test_a_call_whose_end_was_lost_counts_against_a_rate_and_no_longer_runs(ledger):
    """Its worker has told of that end, and does not again."""
    one, limits = lease(ledger), {"concurrency": 1, "rate": [2, 3600]}
    assert [ask(ledger, one, number, **limits) for number in (1, 2, 3)] == [True, True, False]
