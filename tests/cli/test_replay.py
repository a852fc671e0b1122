"""`onceward replay` says what a deploy would do, and touches nothing."""

import asyncio
import inspect
import math
from pathlib import Path

import pytest
from support import changing
from support.commands import refusal, report, run, spoil
from support.deploys import deployed
from support.stored import stream_of
from support.waiting import reaches, until

OLD, NEW, UNRULY = (f"{changing.__file__}:{name}" for name in ("old", "new", "unruly"))
TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'onceward'"

FINE = ["harmless", "harmless_held", "harmless_busy", "harmless_plain", "versioned"]
# Those whose hold has the very words of the replay.
HELD_ALIKE = {
    **dict.fromkeys(["renamed_tool", "renamed_nested", "raises", "step_value"], "diverged"),
    **dict.fromkeys(["new_effect", "new_effect_plain", "removed_wait", "added_wait"], "diverged"),
    **dict.fromkeys(["arguments", "nested_arguments", "concurrent_arguments"], "diverged"),
    "removed_last_effect": "diverged",
    "bug": "bug",
    "result_value": "result_lost",
}
# Those that are held only once they have gone on.
HELD_LATER = {
    "removed_effect": "diverged",
    "new_effect_held": "diverged",
    "own_arguments": "stalled",
}
NEVER_HELD = {
    "new_step": "unchecked",
    "gives_up": "aborts",
    "lost_undo": "gone",
    "lost_staged_tool": "gone",
    "lost_function": "gone",
    "rolled_back": "newer",
}


@pytest.fixture
def books(tmp_path, monkeypatch):
    monkeypatch.setenv("BOOKS", str(path := tmp_path / "books"))
    path.touch()
    return path


def everything(ledger):
    tables = (name for (name,) in ledger.sql(TABLES))
    return {t: ledger.sql(f"SELECT r::text FROM onceward.{t} r ORDER BY 1") for t in tables}


def id_of(name):
    return f"{name}:{name}"


async def stand(app, flows, names):
    """Starts these, and waits until each has done all that it can."""

    async def has_stopped(name):
        workflow = await app._session().workflow(id_of(name))
        if name == "harmless_busy":  # which stays in memory
            return any(wait.name for wait in workflow.waits.all.values())
        return workflow.waits_for or workflow.wakes_at == math.inf

    for name in names:
        if inspect.isawaitable(started := flows[name].start(name)):
            await started
    for name in names:
        await until(lambda name=name: has_stopped(name))


async def test_its_verdicts_are_what_the_deploy_then_does(ledger, books):
    async with deployed(changing.declare, new=False) as (app, flows):
        await stand(app, flows, list(flows))
    before, acts = everything(ledger), books.read_text()

    same, changed = await asyncio.gather(report("replay", OLD), report("replay", NEW, exits=1))

    assert (everything(ledger), books.read_text()) == (before, acts)
    assert (same["verdicts"], same["findings"]) == ({"fine": len(flows)}, [])
    found = {finding["id"].partition(":")[0]: finding for finding in changed["findings"]}
    verdicts = {name: finding["verdict"] for name, finding in found.items()}
    assert verdicts == HELD_ALIKE | HELD_LATER | NEVER_HELD
    assert (changed["replayed"], changed["verdicts"]["fine"]) == (len(flows), len(FINE))
    assert "charge for 'removed_effect'" in found["removed_effect"]["reason"]
    assert "the undo of book for 'lost_undo'" in found["lost_undo"]["reason"]
    assert "KeyError" in found["bug"]["traceback"] and "hunter2" not in str(found["bug"])
    assert not any(finding["already"] for finding in found.values())

    async with deployed(changing.declare, new=True) as (app, _):
        for hold in await app.holds():
            if hold.kind == "approval":
                await app.approve(hold.effect_id, by="al")
        for name in flows.keys() - {"lost_staged_tool"}:
            await app.signal(id_of(name), "go")

        async def hold_of(name):
            holds = (await app.status(id_of(name))).holds
            return next((hold for hold in holds if hold.kind == verdicts[name]), None)

        for name in (*HELD_ALIKE, *HELD_LATER):
            hold = await until(lambda name=name: hold_of(name))
            assert name in HELD_LATER or hold.reason == found[name]["reason"]
        for name in (*FINE, "new_step", "lost_undo"):
            await reaches(app, id_of(name), "committed")
        await reaches(app, id_of("gives_up"), "aborted")

        # Beside this live worker, which keeps trying them again.
        again = await report("replay", NEW, id_of("bug"), "inner:nested_arguments", exits=1)
        mended = await run("replay", OLD, id_of("bug"), id_of("arguments"), id_of("harmless"))

    assert [(f["id"], f["verdict"], f["already"]) for f in again["findings"]] == [
        (id_of("bug"), "bug", True),
        (id_of("nested_arguments"), "diverged", True),
    ]
    assert mended.stdout == "Replayed 2 workflows of shop: 2 fine.\n"


async def test_code_that_reaches_for_the_ledger_changes_nothing_and_is_not_called_fine(
    ledger, books
):
    async with deployed(changing.declare_unruly, new=False) as (app, declared):
        sleeper, shipper, later, unruly, ways = declared
        await app.send("news", "unread")
        ids = [later.start_after(3600, "7"), shipper.start("7"), sleeper.start("7")]
        ids += map(unruly.start, [*ways, "abort"])
        for id in (*ids, unruly.start("hang")):
            await reaches(app, id, "held" if id == "shipper:7" else "waiting")
    before = everything(ledger)

    found, hung = await asyncio.gather(
        report("replay", UNRULY, *ids, exits=1),
        report("replay", UNRULY, "unruly:hang", "--timeout", "1", exits=1),
    )

    assert (everything(ledger), books.read_text()) == (before, "")
    # The abort, which is made in the workflow's own scope, goes to its own copy of the ledger.
    assert found["verdicts"] == {"fine": 4, "unchecked": len(ways)}
    assert [finding["id"] for finding in found["findings"]] == [f"unruly:{how}" for how in ways]
    assert all("was refused" in finding["reason"] for finding in found["findings"])
    assert hung["verdicts"] == {"unchecked": 1} and "no further" in hung["findings"][0]["reason"]


async def test_a_bad_record_a_wrong_id_and_an_import_that_writes_are_told(ledger, books, tmp_path):
    async with deployed(changing.declare, new=False) as (app, flows):
        await stand(app, flows, ["arguments", "versioned"])
    spoil(ledger, stream_of(id_of("versioned")), 2)
    eager = Path(tmp_path, "eager.py")
    eager.write_text(
        "import onceward as ow\napp = ow.App('shop')\napp.signal_sync('arguments:arguments', 'go')"
    )
    before = everything(ledger)

    told, unknown, imported = await asyncio.gather(
        run("replay", NEW, exits=1),
        refusal("replay", NEW, "book:7"),
        refusal("replay", f"{eager}:app"),
    )

    text = " ".join(told.stdout.split())
    assert "diverged arguments:arguments why" in text and "cents was 5 and is now 7" in text
    assert "unchecked versioned:versioned why The ledger cannot be trusted" in text
    assert text.endswith("Replayed 2 workflows of shop: 1 diverged, 1 unchecked.")
    assert "No workflow of shop with the id 'book:7' has begun" in unknown
    assert "eager.py:3" in imported and "writes nothing" in imported
    assert everything(ledger) == before
