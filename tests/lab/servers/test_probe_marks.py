"""`--mark`: what reaches the contract file, and what the gateway then relies on."""

import json

import pytest
from support.liar import CONTRACTS, ITEM, PROBES, books, description, serving
from support.probing import probe, save  # noqa: F401

from onceward._contracts.choice import choose
from onceward._contracts.files import load

# ruff: noqa: F811

ORDER = {"order": PROBES["order"]}
TAG = {"tag": PROBES["tag"]}
BLIND = {"order": {"arguments": ITEM, "observe": books("any")}}


@pytest.fixture
def mark(probe):
    def mark(file, plan, lie=None, *arguments, **options):
        with serving(lie, **options) as server:
            probe(plan, "--http", server.url, "--contracts", file, "--mark", file, *arguments)
        return json.loads(file.read_text())["tools"]

    return mark


def test_the_gateway_stops_relying_on_what_was_refuted_and_nothing_else_is_lost(mark, save):
    tools = {
        "order": {"note": "für später", **CONTRACTS["order"], "visible": False},
        "status": {"hidden": True},
        "other": {"timeout": 1.5, "probed": {"lookup": "refuted"}},
    }
    file = save("contracts.json", tools=tools, note="ours", **{"$schema": "contract.json"})
    file.chmod(0o640)
    (link := file.with_name("link.json")).symlink_to(file)
    before = json.loads(file.read_text())

    mark(link, ORDER, "key ignored")

    operations = description()["operations"].items()
    listed = {name: {"inputSchema": op | {"body": "json"}} for name, op in operations}
    contract, _, misfit, *_ = choose("order", listed, load(str(file)).tools)
    assert misfit is None and contract.dedupes_for is None
    assert set(contract.contract("order").established) == {"lookup", "void", "quote", "undo"}
    after = json.loads(file.read_text())
    del after["tools"]["order"]["probed"], after["tools"]["order"]["pin"]
    del after["tools"]["status"]["pin"]
    assert json.dumps(after) == json.dumps(before) and "für" in file.read_text()
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    assert not list(file.parent.glob(".onceward*"))


def test_only_a_run_that_tests_a_property_lifts_its_refutation(mark, save):
    file = save("contracts.json", tools={"order": {"dedupes_for": 60}})

    runs = [(ORDER, "key ignored"), (BLIND,), (ORDER, None, "--max-calls", 20), (ORDER,)]
    marks = [mark(file, *run)["order"]["probed"]["dedupes_for"] for run in runs]

    assert marks == ["refuted", "refuted", "refuted", "established"]


def test_an_undo_stays_refuted_while_its_failing_part_goes_untested(mark, save):
    file = save("contracts.json", tools={"order": {"undo": CONTRACTS["order"]["undo"]}})

    def unclear(request):
        return (200, {}) if request.path == "/stands" else None

    assert mark(file, ORDER, "verify says gone")["order"]["probed"] == {"undo": "refuted"}
    assert mark(file, ORDER, meddle=unclear)["order"]["probed"] == {"undo": "refuted"}
    assert mark(file, ORDER)["order"]["probed"] == {"undo": "established"}


def test_published_contracts_are_copied_in_with_their_verdicts(probe, tmp_path):
    file = tmp_path / "new.json"
    with serving("confirm does nothing") as server:
        probe({"reserve": PROBES["reserve"]}, "--http", server.url, "--mark", file)
    with serving("price orders") as server:
        plan = BLIND | {"price": {"arguments": ITEM, "beside": "reserve"}}
        probe(plan | {"reserve": PROBES["reserve"]}, "--http", server.url, "--mark", file)
        first, second = (load(str(file)).tools[name] for name in ("reserve", "price"))

    assert first.probed == {"expires_in": "established"} and first.pin and second.pin
    assert not second.read_only and load(str(file)).tools.keys() == {"reserve", "price"}


def test_a_reservation_is_refuted_with_its_confirm(mark, save):
    file = save("contracts.json", tools={"reserve": CONTRACTS["reserve"]})

    mark(file, {"reserve": PROBES["reserve"]}, "confirm does nothing")

    assert load(str(file)).tools["reserve"].trusted().confirm is None


def test_a_contract_whose_pin_does_not_fit_is_neither_tested_nor_pinned_anew(probe, save):
    tools = {"tag": {"idempotent": True, "pin": "sha256:" + "0" * 32}}
    file = save("contracts.json", tools=tools)
    with serving() as server:
        ran = probe(TAG, "--http", server.url, "--contracts", file, "--mark", file)

    assert "has changed since its contract was written" in ran.evidence("tag idempotent")
    assert json.loads(file.read_text())["tools"] == tools and not server.shop.calls


def test_a_file_that_cannot_take_the_verdicts_is_refused_before_any_effect(probe, save, tmp_path):
    other = save("other.json", tools={"tag": {"dedupes_for": 60}})
    with serving() as server:
        errors = [
            probe(TAG, "--http", server.url, "--mark", file).err
            for file in (other, tmp_path / "no" / "folder.json", tmp_path / "plan.json", tmp_path)
        ]

    whys = ["another contract for tag", "cannot be written", "at probes", "cannot be read"]
    assert all(why in error for why, error in zip(whys, errors, strict=True)), errors
    assert not server.shop.calls


@pytest.mark.parametrize("edited", ["other", "tag"])
def test_an_edit_made_during_the_run_is_kept(probe, save, edited):
    tools = {"tag": {"idempotent": True}}
    file = save("contracts.json", tools=tools)

    def edit(request):
        if request.path == "/tag" and len(request.server.shop.tags) == 1:
            save("contracts.json", tools=tools | {edited: {"visible": True}})

    with serving(meddle=edit) as server:
        ran = probe(TAG, "--http", server.url, "--contracts", file, "--mark", file)

    kept = json.loads(file.read_text())["tools"]
    assert kept[edited] == {"visible": True} and "tag idempotent" in ran.having("established")
    assert (ran.status, "probed" in kept["tag"]) == ((1, False) if edited == "tag" else (0, True))
