"""A statement about a few streams reads little of a large ledger, even one with no statistics."""

import json

import psycopg
import pytest

from onceward._ledger.sql import SQL

FEW = [str(number) for number in range(1000, 10_000, 2000)]
HEADS = json.dumps({name: [3, "seal"] for name in FEW})
MOST_PAGES = 100  # of over 3,000
MORE_PAGES = {"stream_names": 500, "read_restated": 250}
STATEMENTS = {
    "read": {"heads": json.dumps(dict.fromkeys(FEW, 0)), "most": None},
    "read_restated": {"heads": json.dumps({**dict.fromkeys(FEW, -1), "long": -1}), "most": None},
    "places": {"heads": json.dumps(dict.fromkeys(FEW, 1))},
    "before_last": {"stream": "9000", "last": 1},
    "missing_records": {"records": '[["9000", 1, "seal", 0], ["lost", 1, "seal", 0]]'},
    "indexed": {"streams": FEW},
    "named": {"start": "9000"},
    "stream_names": {"after": "", "most": 100},
    "prune_firsts": {"streams": FEW},
    "prune_copy": {"heads": HEADS, "most": 100, "stream": "9000", "log_id": 1},
    "prune_behind": {"heads": HEADS},
}


@pytest.fixture
def large(ledger):
    ledger.sql("""
        INSERT INTO onceward.log
        SELECT place, 1, now(), gen_random_uuid(), 1, n, '', 'shop', 'step', 'seal',
               repeat('x', 300)::bytea
        FROM generate_series(1, 20000) n, generate_series(1, 3) place
    """)
    ledger.sql("""
        INSERT INTO onceward.streams (head, opened_at, blocked, stream, app, code, state)
        SELECT 3, now(), false, n, 'shop', 'charge', 'confirmed' FROM generate_series(1, 20000) n
    """)
    ledger.sql("""
        INSERT INTO onceward.log
        SELECT place, 1, now(), gen_random_uuid(), 1, 'long', '', 'shop',
               CASE place % 200 WHEN 190 THEN 'restated' ELSE 'queued' END, 'seal',
               repeat('x', 300)::bytea
        FROM generate_series(1, 10000) place
    """)
    return ledger


def pages(connection, name):
    explain = b"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) " + SQL[name]
    connection.execute(explain, STATEMENTS[name])  # which reads the catalogs
    [([result],)] = connection.execute(explain, STATEMENTS[name])
    return result["Plan"]["Shared Hit Blocks"] + result["Plan"]["Shared Read Blocks"]


@pytest.mark.parametrize("statistics", [False, True])
def test_it_reads_few_pages(large, statistics):
    with psycopg.connect(large.owner_url) as connection:
        if statistics:
            connection.execute("ANALYZE onceward.log, onceward.streams")
        read = {name: pages(connection, name) for name in STATEMENTS}

    assert {name: n for name, n in read.items() if n > MORE_PAGES.get(name, MOST_PAGES)} == {}


def test_a_read_is_not_compiled_while_the_log_has_no_statistics(large):
    plans = []
    with psycopg.connect(large.owner_url) as connection:
        connection.add_notice_handler(lambda notice: plans.append(notice.message_primary))
        try:
            connection.execute("LOAD 'auto_explain'")
        except psycopg.errors.UndefinedFile:
            pytest.skip("this PostgreSQL has no auto_explain")
        connection.execute("""
            SET auto_explain.log_min_duration = 0;
            SET auto_explain.log_nested_statements = on; SET auto_explain.log_level = notice
        """)
        rows = connection.execute(SQL["read"], {"heads": '{"7": 0}', "most": None}).fetchall()

    assert [row[0] for row in rows] == ["7"] * 3
    assert "log_pkey" in "".join(plans) and "JIT" not in "".join(plans)
