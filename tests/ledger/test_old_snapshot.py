"""A forgotten transaction blocks vacuum through 100,000 effects."""

import pytest
from support.doctor import doctor

from bench import snapshot


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_an_old_snapshot_causes_no_duplicate_and_is_named(private_ledger):
    with snapshot.old_snapshot(private_ledger.owner_url) as pid:
        acts, stretches = await snapshot.load(100_000)
        report = await doctor(private_ledger.url)

    assert len(acts) == acts.total() == 100_000
    assert f"blocked by session {pid} " in report.one("vacuum", "warning")
    for rate, sweep in stretches:
        print(f"{rate:,.0f} effects a second, and then a sweep takes {sweep:.1f} ms")
