"""Code is changed on purpose, and work that began before goes on as it began."""

import pytest
from support.deploys import deployed, hold_of
from support.shop import Provider, tool
from support.waiting import reaches


def declare(app, provider, version, nested=False):
    mail, text = tool(app, "mail", provider), tool(app, "text", provider)

    @app.workflow(key="id", version=version)
    async def greet(id: str):
        await (text(f"text {id}") if app.version() >= 2 else mail(f"mail {id}"))
        await app.receive("go")
        return app.version()

    @app.workflow(key="id")
    async def outer(id: str):
        return await greet(id) * app.version()

    return outer if nested else greet


@pytest.mark.parametrize("nested", [False, True])
async def test_old_runs_finish_on_the_old_path_and_new_ones_only_in_new_workers(ledger, nested):
    provider = Provider()
    async with deployed(declare, provider, 1, nested) as (old, first):
        await reaches(old, before := await first.start("7"), "waiting")
    async with deployed(declare, provider, 2, nested) as (new, second):
        await reaches(new, after := await second.start("8"), "waiting")
        await new.signal(before, "go")
        assert await new.result(before) == 1
    claims = "SELECT count(*) FROM onceward.log WHERE route_status = 'claimed'"
    async with deployed(declare, provider, 1, nested) as (old, _):
        claimed = ledger.sql(claims)
        await old.signal(after, "go")
        with pytest.raises(TimeoutError):
            await old.result(after, timeout=1)
        assert ledger.sql(claims) == claimed
        async with deployed(declare, provider, 2, nested):
            assert await old.result(after) == 2
    assert provider.acts == ["mail 7", "text 8"]


async def test_after_a_rollback_newer_work_is_held_until_its_code_is_back(ledger, monkeypatch):
    monkeypatch.setattr("onceward._runtime.workflow.versions.LONGEST_DEPLOY", 0.5)
    async with deployed(declare, provider := Provider(), 2) as (app, greet):
        await reaches(app, id := await greet.start("7"), "waiting")
    async with deployed(declare, provider, 1) as (app, _):
        await app.signal(id, "go")
        assert "version 2 of greet" in (await hold_of(app, "bug")).reason
    async with deployed(declare, provider, 2) as (app, _):
        assert await app.result(id) == 2
