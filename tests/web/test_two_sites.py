"""Two banks pay each other through partitions, kills and quota errors."""

import json
import random
import time
from collections import Counter
from typing import NamedTuple

import pytest
from support.islands import ONCEWARD, PORT, TIMEOUT, two_sites

from onceward._core.messaging import wire

EACH_WAY = 5000
AHEAD = 500  # let in beyond each fault, so that none meets an idle site
BETWEEN = 450  # transfers from one fault to the next
ROLES = ("server", "relay", "branch")


class Order(NamedTuple):
    n: int
    payer: int
    payee: int
    cents: int
    ordered: bool


def draw(seed):
    dice = random.Random(seed)
    return [
        Order(n, dice.randrange(100), dice.randrange(100), dice.randrange(1, 10**5), n % 20 == 0)
        for n in range(EACH_WAY)
    ]


def count(site, destination, condition):
    query = f"SELECT count(*) FROM onceward.streams WHERE app = %s AND {condition}"
    return site.sql(query, [f"bus:{destination}"])[0][0]


def claimed(site, destination):
    """By the newest lease alone, since a process that was killed earlier may still have claims."""
    newest = f"SELECT max(owner) FROM onceward.streams WHERE app = 'bus:{destination}'"
    return count(site, destination, f"owner = ({newest})")


def delivered(site):
    return count(site, site.far.name, "state = 'delivered'")


def bodies(site, destination, kind):
    """The records of one kind, by the id of their message."""
    query = """
        SELECT effect_id, payload FROM onceward.log JOIN onceward.streams ON stream = destination
        WHERE app = %s AND route_status = %s
    """
    return {id: json.loads(body) for id, body in site.sql(query, [f"bus:{destination}", kind])}


def in_doubt(site):
    """The transfers that the far site has recorded, and for which this one has no receipt."""
    keys = """
        SELECT payload FROM onceward.log JOIN onceward.streams ON stream = destination
        WHERE app = %s AND log_id = 1 AND state <> 'delivered'
    """
    there, here = (
        {json.loads(sent)["payload"]["n"] for (sent,) in one.sql(keys, [f"bus:{site.far.name}"])}
        for one in (site.far, site)
    )
    return there & here


class Exchange:
    """Each fault gives how many messages it caught in flight."""

    def __init__(self, sites):
        self.sites = sites
        self.orders = {site: draw(site.name) for site in sites}
        self.let_in = dict.fromkeys(sites, 0)
        self.doubts = []  # the fault, the sender, the transfers, and when they were in doubt

    def until(self, condition, seconds=90, pause=0.05):
        deadline = time.monotonic() + seconds
        while not condition():
            for site in self.sites:
                for role, process in site.processes.items():
                    assert process.poll() is None, site.log(role).read_text()[-3000:]
            assert time.monotonic() < deadline, [
                (s.sql("SELECT app, state, count(*) FROM onceward.streams GROUP BY 1, 2"), s.name)
                for s in self.sites
            ]
            time.sleep(pause)

    def feed(self, site, up_to):
        batch = self.orders[site][self.let_in[site] : up_to]
        self.let_in[site] += len(batch)
        site.sql(
            "INSERT INTO orders SELECT * FROM json_populate_recordset(NULL::orders, %s)",
            [json.dumps([order._asdict() for order in batch])],
        )

    def get_going(self, site, mark):
        """Returns while its transfers are crossing, once that many have."""
        mark = max(mark, delivered(site) + 20)
        for each in self.sites:
            self.feed(each, mark + AHEAD)
        self.until(lambda: delivered(site) >= mark, pause=0.1)

    def note_doubts(self, fault, site):
        """No request is under way, so a receipt that is issued later answers a repeat."""
        transfers = in_doubt(site)
        self.doubts.append((fault, site, transfers, time.time()))
        return len(transfers)

    def outlast_a_request(self):
        time.sleep(TIMEOUT + 1)  # the length of the fault, and no wait for anything

    def dead_link(self, site):
        site.ip("link set wire down")
        self.outlast_a_request()
        before = [delivered(each) for each in self.sites]
        time.sleep(0.5)
        assert [delivered(each) for each in self.sites] == before
        caught = min(claimed(each, each.far.name) for each in self.sites)
        site.ip("link set wire up")
        return caught

    def lost_replies(self, site):
        rule = f"ipproto tcp sport {PORT} blackhole"
        site.far.ip(f"rule add {rule}")
        self.outlast_a_request()
        caught = self.note_doubts("lost_replies", site)
        site.far.ip(f"rule del {rule}")
        return caught

    def _restart(self, sender, site, role):
        site.kill(role)
        caught = claimed(site if role == "branch" else sender, sender.far.name)
        if role == "server":
            self.note_doubts("server_killed", sender)
        site.start(role)
        site.ready(role)
        return caught

    def relay_killed(self, site):
        return self._restart(site, site, "relay")

    def server_killed(self, site):
        return self._restart(site, site.far, "server")

    def consumer_killed(self, site):
        self.until(lambda: claimed(site.far, site.far.name), pause=0.005)
        return self._restart(site, site.far, "branch")

    def database_killed(self, site):
        site.far.cluster.kill()
        site.far.disconnect()
        caught = claimed(site, site.far.name)
        site.far.cluster.start()
        return caught


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ten_thousand_transfers_are_each_applied_once(tmp_path):
    with two_sites(tmp_path) as sites:
        exchange, caught, began = Exchange(sites), Counter(), time.monotonic()
        for site in sites:
            assert [route["dst"] for route in json.loads(site.ip("-j route"))] == ["192.0.2.0/30"]
            for role in ROLES:
                # The quota ends when this server is killed.
                site.start(role, *(("--rate", 5) if role == "server" else ()))
        for site in sites:
            for role in ROLES:
                site.ready(role)
            exchange.feed(site, AHEAD)
        exchange.until(lambda: all("HTTP 429" in s.log("relay").read_text() for s in sites))

        faults = ["server_killed", "relay_killed", "lost_replies", "consumer_killed"]
        faults = [(fault, site) for fault in (*faults, "database_killed") for site in sites]
        faults.insert(2, ("dead_link", sites[0]))
        for n, (fault, site) in enumerate(faults):
            for _ in range(4):
                exchange.get_going(site, (n - 1) * BETWEEN)
                caught[fault, site.name] = getattr(exchange, fault)(site)
                if caught[fault, site.name]:
                    break
        for site in sites:
            exchange.feed(site, EACH_WAY)
        for site in sites:
            exchange.until(lambda: delivered(site) == EACH_WAY, 400, 0.5)  # noqa: B023
        exchange.until(lambda: not any(count(s, s.name, "state <> 'done'") for s in sites))
        seconds = time.monotonic() - began

        issued = {site: check_receipts(site) for site in sites}
        for site in sites:
            check_books(site, exchange.orders[site], exchange.orders[site.far])
            assert json.loads(site.run(*ONCEWARD, "verify", "--json"))["records"] > 4 * EACH_WAY
        assert sum(site.sql("SELECT sum(cents) FROM accounts")[0][0] for site in sites) == 0

    repeats = Counter()
    for fault, site, transfers, over in exchange.doubts:
        repeats[fault] += sum(issued[site][n] > over for n in transfers)
    print(f"{seconds:.0f} seconds. In flight: {dict(caught)}. Deduplicated: {dict(repeats)}.")
    assert all(caught.values())
    assert repeats["lost_replies"]


def check_receipts(site):
    """Gives the time at which the receipt for each of its transfers was issued."""
    credential, far = wire.Credential.read(site.credential.read_bytes()), site.far.name
    sent, arrived, issued = bodies(site, far, "sent"), bodies(site.far, far, "sent"), {}
    for id, done in bodies(site, far, "done").items():
        receipt = wire.parse(done["receipt"]["envelope"].encode())
        assert credential.verifies(receipt, done["receipt"]["message_seal"])
        assert (receipt.route_status, receipt.effect_id) == ("receipt", f"bank|{sent[id]['key']}")
        assert arrived[json.loads(receipt.payload)["id"]]["payload"] == sent[id]["payload"]
        issued[sent[id]["payload"]["n"]] = receipt.issued_at / 1e6
    assert len(issued) == len(sent) == len(arrived) == EACH_WAY
    return issued


def check_books(site, outgoing, incoming):
    credits = [n for (n,) in site.sql("SELECT n FROM credits ORDER BY place")]
    assert sorted(credits) == [order.n for order in incoming]
    assert [n for n in credits if incoming[n].ordered] == [o.n for o in incoming if o.ordered]
    balances = dict.fromkeys(range(100), 0)
    for out, into in zip(outgoing, incoming, strict=True):
        balances[out.payer] -= out.cents
        balances[into.payee] += into.cents
    assert dict(site.sql("SELECT id, cents FROM accounts")) == balances
