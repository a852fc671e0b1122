# ruff: noqa: F811
"""A provider hears of no success while its webhook cannot be sealed or stored."""

import httpx
import pytest
from support import hooks
from support.site import serving
from support.vault import moving, site, vault  # noqa: F401
from support.waiting import until

pytestmark = pytest.mark.slow


def poster(server):
    def post(id):
        delivery = hooks.standard({}, id) | {"url": f"{server.url}/v1/webhooks/standard"}
        return httpx.post(**delivery, trust_env=False, timeout=60)

    return post


def count(ledger, table):
    return ledger.sql(f"SELECT count(*) FROM onceward.{table}")[0][0]


async def test_it_is_held_while_the_vault_is_sealed(site, ledger, tmp_path, monkeypatch):
    with serving(ledger, "--webhooks", hooks.configure(tmp_path, monkeypatch)) as server:
        post = poster(server)
        site.vault.seal()

        for reply in post("msg_1"), post("msg_2"):
            assert reply.status_code == 503
            assert site.vault.address not in reply.text
        assert (count(ledger, "arrivals"), count(ledger, "log")) == (2, 0)
        site.vault.unseal()

        await until(lambda: count(ledger, "arrivals") == 0)
        assert count(ledger, "log") == 2
        assert post("msg_1").status_code == 200 and count(ledger, "log") == 2


async def test_it_is_turned_away_while_the_database_is_down(private_ledger, tmp_path, monkeypatch):
    ledger = private_ledger
    with serving(ledger, "--webhooks", hooks.configure(tmp_path, monkeypatch)) as server:
        post = poster(server)
        ledger.cluster.kill()

        for reply in post("msg_1"), post("msg_1"):
            assert reply.status_code == 503
            assert str(ledger.cluster.socket_path.parent) not in reply.text
        ledger.cluster.start()

        await until(lambda: post("msg_1").status_code == 200)
        assert count(ledger, "log") == 1
