"""Four commands pair two sites, which then ask each other through partitions and kills."""

import json
import time

import pytest
from support import asker
from support.islands import ONCEWARD, ROLE, two_sites

from onceward._core.messaging.pair import PORT

EACH_WAY = 500
BATCH = 100


def until(sites, condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        for site in sites:
            for role, process in site.processes.items():
                assert process.poll() is None, site.log(role).read_text()[-3000:]
        assert time.monotonic() < deadline, [site.log("paired").read_text() for site in sites]
        time.sleep(0.05)


def rows(site, table):
    return site.sql(f"SELECT count(*) FROM {table}")[0][0]


def queued(site, queue):
    query = "SELECT count(*) FROM onceward.streams WHERE app = %s AND state = 'waiting'"
    return site.sql(query, [f"bus:{queue}"])[0][0]


def ask_more(sites):
    for site in sites:
        span = [first := rows(site, "questions"), first + BATCH - 1]
        site.sql("INSERT INTO questions SELECT generate_series(%s::int, %s::int)", span)


def troubles(site):
    return site.log("paired").read_text().count("Messages wait")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_thousand_asks_each_get_their_one_reply(tmp_path):
    with two_sites(tmp_path, admitted=False) as sites:
        east, west = sites
        invitation, began = tmp_path / "invitation.json", time.monotonic()

        def terms(site):
            routes = "--receive", site.name, "--forward", site.far.name
            return site.far.name, "--at", site.address, *routes

        east.run(*ONCEWARD, "sites", "invite", *terms(east), "--output", invitation)
        west.run(*ONCEWARD, "sites", "accept", *terms(west), "--invitation", invitation)
        for site in sites:
            site.sql(f"{asker.TABLES}; GRANT ALL ON questions, handled, replies TO {ROLE}")
            site.start("paired")
            site.start("asker")

        def all_answered():
            return all(rows(site, "replies") == rows(site, "questions") for site in sites)

        ask_more(sites)
        until(sites, all_answered)

        # The link is dead while they are asked.
        east.ip("link set wire down")
        ask_more(sites)
        until(sites, lambda: all(queued(s, s.far.name) == BATCH and troubles(s) for s in sites))
        assert [rows(site, "handled") for site in sites] == [BATCH, BATCH]
        east.ip("link set wire up")
        until(sites, all_answered)

        # They have crossed, and are handled while nothing comes back.
        locks = [site.locking("handled") for site in sites]
        ask_more(sites)
        until(sites, lambda: all(queued(s, f"replies:{s.far.name}") == BATCH for s in sites))
        before, rule = [*map(troubles, sites)], f"ipproto tcp sport {PORT} blackhole"
        for site in sites:
            site.ip(f"rule add {rule}")
        for lock in locks:
            lock.close()
        until(sites, lambda: all(rows(site, "handled") == 3 * BATCH for site in sites))
        until(sites, lambda: all(troubles(s) > n for s, n in zip(sites, before, strict=True)))
        assert [rows(site, "replies") for site in sites] == [2 * BATCH, 2 * BATCH]
        for site in sites:
            site.ip(f"rule del {rule}")
        until(sites, all_answered)

        # A link breaks, and then a server dies, in the midst of the traffic.
        for fault in ("link", "server"):
            handled = rows(west, "handled")
            ask_more(sites)
            until(sites, lambda: rows(west, "handled") > handled)  # noqa: B023
            if fault == "link":
                before = troubles(east)
                east.ip("link set wire down")
                until(sites, lambda: troubles(east) > before or all_answered())  # noqa: B023
                east.ip("link set wire up")
            else:
                west.kill("paired")
                west.start("paired")
            until(sites, all_answered)

        for site in sites:
            handled = site.far.sql("SELECT n, token FROM handled ORDER BY n")
            assert [n for n, _ in handled] == [*range(EACH_WAY)]
            assert site.sql("SELECT n, token FROM replies ORDER BY n") == handled
            assert json.loads(site.run(*ONCEWARD, "holds", "--json")) == []
            assert "Traceback" not in site.log("paired").read_text()
    print(f"{time.monotonic() - began:.0f} seconds.")
