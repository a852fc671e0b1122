"""What a check, an approver and a stale writer are told of the whole flow."""

import json

import pytest
from support.deploys import command_line
from support.folders import edit
from support.waiting import until

import onceward as ow
from onceward._core.workflow.flow import Result, Tracer

SETTINGS = "HOST=example.com\nTOKEN=sk_live_4eC39HqLyjWD\n"


@pytest.mark.parametrize(
    ("result", "text", "carries"),
    [
        (SETTINGS, "use https://example.org/?k=sk_live_4eC39HqLyjWD.", True),
        ({"rows": [{"password": "hunter"}]}, "it is:hunter!", True),
        ({"card": 4242424242424242}, "card 4242424242424242", True),
        ("write to grace@example.com today", "cc grace@example.com", True),
        ("The shipment is delayed because of the weather", "The shipment is here", False),
        ({"ok": True, "count": 3, "id": None}, "True 3 None", False),
    ],
)
def test_which_arguments_carry_an_earlier_result(result, text, carries):
    assert bool(Tracer([Result("read", result)]).sources({"body": [text]})) == carries


@pytest.fixture
def job(app, folder, mail):
    @app.tool(read_only=True)
    async def settings() -> str:
        return SETTINGS

    @app.tool(key="title", secret="password")
    async def open_ticket(title: str, password: str) -> str:
        return "TICKET-1234"

    @app.workflow
    async def tidy():
        ((await app.workspace(folder)).path / "gone.txt").unlink()

    @app.workflow(key="approval")
    async def job(approval: bool):
        work = await app.workspace(folder, approval=approval)
        edit(work.path, 1, "first, with correct-horse")
        await tidy()
        await open_ticket("Broken", "correct-horse")
        await mail.on_commit("all", (await settings()).split("=")[-1])
        await mail.on_commit("team", "nothing new")

    job.nested = tidy
    return job


async def test_a_check_sees_the_diff_what_was_sent_and_what_each_mail_carries(job, folder, mails):
    seen = []
    job.nested.check(lambda flow: seen.append(flow))
    job.check(lambda flow: seen.append(flow) or "no")

    with pytest.raises(ow.Aborted):
        await job(False)
    nested, flow = seen
    assert [(change.kind, change.path) for change in nested.changes] == [("deleted", "gone.txt")]
    assert "-gone.txt\n" in flow.diff and "+first" in flow.diff
    assert [(e.name, e.key, e.result) for e in flow.sent] == [
        ("open_ticket", "Broken", "TICKET-1234")
    ]
    assert [[source.name for source in item.sources] for item in flow] == [["settings"], []]
    assert (folder / "gone.txt").exists() and not mails


async def test_show_gives_an_approver_the_same_without_secrets(app, job):
    await job.start(True)
    (hold,) = await until(app.holds)
    for id in (hold.effect_id, "job:true"):
        shown = await command_line("show", id)
        assert "=== deleted gone.txt" in shown and "mail  carries what came from settings" in shown
        assert "+first, with" in shown and "correct-horse" not in shown
    flow = json.loads(await command_line("show", "job:true", "--json"))["flow"]
    assert flow["carried"] == [{"tool": "mail", "from": ["settings"]}]


@pytest.mark.parametrize(("writer", "is_shown"), [("acme", True), ("another", False)])
async def test_stale_says_what_has_changed_but_no_other_tenants_values(app, writer, is_shown):
    @app.tool(read_only=True, resource="page")
    async def fetch() -> None: ...

    @app.tool(resource="page", secret="password")
    async def publish(text: str, password: str) -> None: ...

    with ow.tenant("acme"):
        async with app.begin("slow") as turn:
            await fetch()
            turn.suspend()
    with ow.tenant(writer):
        await publish("Spring prices", "correct-horse")
    with ow.tenant("acme"):
        async with app.begin("slow"):
            with pytest.raises(ow.Stale, match="The latest writes: publish") as stale:
                await publish("Old prices", "battery-staple")
    assert ("Spring prices" in str(stale.value)) == is_shown
    assert "correct-horse" not in str(stale.value)
