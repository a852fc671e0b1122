"""Each check establishes an honest shop's contract, and refutes one that lies in that one way."""

import sys
import time

import pytest
from support import liar
from support.liar import CONTRACTS, ITEM, PROBES, books, serving
from support.probing import probe, save  # noqa: F401

# ruff: noqa: F811

ORDER = {"order": PROBES["order"]}
TRUE = {
    *(f"order {name}" for name in ("observation", "dedupes_for", "lookup", "void", "quote")),
    *(f"order undo{name}" for name in ("", ".verify", ".idempotent", ".recovered")),
    *("tag observation", "tag idempotent", "price read_only"),
    *(f"reserve {name}" for name in ("observation", "confirm", "confirm.dedupes_for", "cancel")),
}


def test_an_honest_service_has_all_established_that_can_be(probe):
    with serving() as server:
        ran = probe(PROBES, "--http", server.url)

    assert (ran.status, ran.having("established")) == (0, TRUE)
    assert ran.having("not tested") == {"order settles_in"}
    assert "length of the window" in ran.findings["order dedupes_for"]["cannot_show"]
    assert f'"calls": {len(server.shop.calls)},' in ran.out
    keys = {
        kind: {key for tool, _, key in server.shop.calls if tool in kind}
        for kind in (("order", "reserve"), ("refund", "confirm"), ("books", "status", "price"))
    }
    writes, sequels, reads = keys.values()
    assert reads == {None} and None not in writes | sequels and not writes & sequels


def test_an_mcp_server_is_probed_alike(probe):
    ran = probe(PROBES, "--", sys.executable, liar.__file__, "void denies")

    assert (ran.status, ran.having("refuted")) == (1, {"order void"})
    assert ran.having("established") == TRUE - {"order void"}


@pytest.mark.parametrize(
    ("lie", "claim", "evidence"),
    [
        (
            "key ignored",
            "order dedupes_for",
            "same id took effect: the observation went 0 -> 1 -> 2",
        ),
        ("key races", "order dedupes_for", "8 calls at once under one id did not leave one"),
        ("other result", "order dedupes_for", 'original result: {"number":-1} for'),
        ("repeat fails", "order dedupes_for", "original result, but was an error"),
        ("tag piles up", "tag idempotent", "same id took effect"),
        ("tag races", "tag idempotent", "8 calls at once"),
        ("tag needs its key", "tag idempotent", "only while its id is remembered"),
        ("lookup finds nothing", "order lookup", "as absent an effect that had happened"),
        ("lookup finds all", "order lookup", "as confirmed an effect that was not yet sent"),
        ("lookup gives the last", "order lookup", "did not give the original result"),
        ("lookup goes by item", "order lookup", "another had the same arguments"),
        ("lookup orders", "order lookup", "asking changed something"),
        ("void bars nothing", "order void", "took effect after its void"),
        ("void denies", "order void", "as absent an effect that had happened"),
        ("barred call succeeds", "order void", "reads as confirmed"),
        ("price orders", "order quote", "it changed something"),
        ("refund does nothing", "order undo", "it was confirmed, and the observation went 2 -> 2"),
        ("refund takes all", "order undo", "went 2 -> 0, where before the effect it was 1"),
        ("refund fails", "order undo", "no refunds"),
        ("refund repeats", "order undo.idempotent", "went 1 -> 0 -> -1"),
        ("verify says gone", "order undo.verify", "gone that still stood"),
        ("verify says stands", "order undo.verify", "an undone effect stands"),
        ("confirm does nothing", "reserve confirm", "nothing shows it"),
        ("confirm repeats", "reserve confirm.dedupes_for", "same id took effect"),
        ("refund does nothing", "reserve cancel", "went 2 -> 2"),
    ],
)
def test_one_lie_refutes_one_property(probe, lie, claim, evidence):
    tool = claim.split()[0]
    with serving(lie) as server:
        ran = probe({tool: PROBES[tool]}, "--http", server.url)

    assert (ran.status, ran.having("refuted")) == (1, {claim})
    assert evidence in ran.evidence(claim)


def test_a_read_that_writes_is_refuted(probe):
    with serving("price orders") as server:
        plan = {name: PROBES[name] for name in ("price", "order")}
        ran = probe(plan, "--http", server.url, tools={"order": {}})

    assert ran.having("refuted") == {"price read_only"}


def test_a_void_that_is_wrong_only_in_a_race_is_refuted(probe):
    """It does not see an order that is under way, which then lands."""

    def meddle(request):
        shop = request.server.shop
        ordered = sum(tool == "order" for tool, *_ in shop.calls)
        voided = sum(tool == "void" for tool, *_ in shop.calls)
        if request.path == "/void" and voided >= 2 and ordered >= 4:
            return 200, {"state": "absent"}

    with serving(meddle=meddle) as server:
        ran = probe(
            ORDER, "--http", server.url, tools={"order": {"void": CONTRACTS["order"]["void"]}}
        )

    assert "racing the original, it said absent" in ran.evidence("order void")
    assert ran.having("refuted") == {"order void"}


def test_an_undo_that_skips_an_effect_that_was_only_found_is_refuted(probe):
    lookup = {k: v for k, v in CONTRACTS["order"]["lookup"].items() if k != "result"}
    undo = {"tool": "refund", "arguments": liar.NUMBER}
    with serving() as server:
        careful = probe(
            ORDER, "--http", server.url, tools={"order": {"lookup": lookup, "undo": undo}}
        )
        undo["skip_if"] = "result.json.number == `null`"
        ran = probe(ORDER, "--http", server.url, tools={"order": {"lookup": lookup, "undo": undo}})

    assert "owned up to residue" in careful.evidence("order undo.recovered") and not careful.status
    assert ran.having("refuted") == {"order undo.recovered"}


@pytest.mark.parametrize(
    ("observe", "why"),
    [
        (books("tickets"), "does not see an effect: it stayed 0"),
        (books("any"), "two effects cannot be told from one"),
        (books("clock"), "with no call in between"),
        (books("net") | {"tool": "missing"}, "the observation failed"),
        (books("net") | {"value": "length(reply.json.net)"}, "The expression"),
    ],
)
def test_an_observation_that_cannot_count_establishes_nothing(probe, observe, why):
    plan = {"order": {"arguments": ITEM, "observe": observe}, "price": PROBES["price"]}
    missing = {"missing": {"method": "GET", "path": "/missing"}}
    with serving("key ignored") as server:
        ran = probe(plan, "--http", server.url, operations=missing)

    assert ran.status == 0 and ran.having("not tested") == set(ran.findings)
    assert why in ran.evidence("order dedupes_for") and why in ran.evidence("price read_only")


def test_an_observation_that_is_blind_to_repeats_does_not_establish_the_key(probe):
    """It tells two effects apart only if their arguments differ."""
    with serving() as server:
        ran = probe(
            {"tag": PROBES["tag"]}, "--http", server.url, tools={"tag": {"dedupes_for": 60}}
        )

    assert "nothing shows that the id counts" in ran.evidence("tag dedupes_for")
    assert "tag dedupes_for" in ran.having("not tested")


def test_an_observation_that_differs_between_trials_cannot_judge_concurrent_repeats(probe):
    plan = {"order": {"arguments": ITEM, "observe": books("orders")}}
    with serving() as server:
        ran = probe(plan, "--http", server.url, tools={"order": {"dedupes_for": 60}})

    assert "Observe a count" in ran.evidence("order dedupes_for") and ran.status == 0


def test_nothing_is_refuted_by_a_repeat_after_the_window(probe):
    with serving("key ignored") as server:
        ran = probe(ORDER, "--http", server.url, tools={"order": {"dedupes_for": 1e-6}})

    assert ran.evidence("order dedupes_for") == "the trials took longer than dedupes_for"


def test_nothing_is_refuted_by_a_passing_error(probe):
    def meddle(request):
        if request.headers["Idempotency-Key"] in request.server.shop.results:
            return 503, {}

    with serving(meddle=meddle) as server:
        ran = probe(ORDER, "--http", server.url, tools={"order": {"dedupes_for": 60}})

    assert ran.status == 0 and "order dedupes_for" in ran.having("not tested")


@pytest.mark.parametrize(("settles_in", "verdict"), [(0.01, "established"), (31, "not tested")])
def test_a_lookup_may_lag_for_as_long_as_its_contract_says(probe, settles_in, verdict):
    asked = []

    def meddle(request):
        asked.extend([request.path] * (request.path == "/status"))
        if request.path == "/status" and len(asked) == 2:
            return 200, {"state": "absent"}

    contract = {"settles_in": settles_in, "lookup": CONTRACTS["order"]["lookup"]}
    with serving(meddle=meddle) as server:
        ran = probe(ORDER, "--http", server.url, tools={"order": contract})

    assert "order lookup" in ran.having(verdict)


def test_a_confirm_that_the_plan_cannot_see_is_not_tested(probe):
    with serving() as server:
        ran = probe({"reserve": {"arguments": ITEM, "observe": books("net")}}, "--http", server.url)

    assert {"reserve confirm", "reserve confirm.dedupes_for"} <= ran.having("not tested")
    assert "reserve cancel" in ran.having("established")


def test_the_id_goes_in_its_argument_too(probe):
    with serving() as server:
        plan = {
            "order": {"arguments": {}, "observe": books("orders") | {"value": "reply.json.net"}}
        }
        probe(
            plan, "--http", server.url, tools={"order": {"id_argument": "item", "idempotent": True}}
        )

    [(arguments, key)] = [call[1:] for call in server.shop.calls if call[0] == "order"]
    assert arguments == {"item": key}


def test_a_read_may_fail_only_if_the_plan_says_so(probe):
    def meddle(request):
        return (404, {"tags": 0}) if request.path == "/books" and not server.shop.tags else None

    strict, lenient = (
        {"tag": {"arguments": ITEM, "observe": books("tags") | o}} for o in ({}, {"may_fail": True})
    )
    with serving(meddle=meddle) as server:
        runs = [probe(plan, "--http", server.url) for plan in (strict, lenient)]

    assert ["tag idempotent" in ran.having("established") for ran in runs] == [False, True]


def test_a_failed_setup_sends_no_sample(probe):
    plan = {"tag": PROBES["tag"] | {"setup": [{"tool": "missing"}]}}
    with serving() as server:
        ran = probe(
            plan, "--http", server.url, operations={"missing": {"method": "POST", "path": "/x"}}
        )

    assert "the setup's missing failed" in ran.evidence("tag idempotent") and not server.shop.calls


def test_each_observation_waits_for_the_lag(probe):
    times = []
    with serving(meddle=lambda request: times.append(time.monotonic())) as server:
        probe({"tag": PROBES["tag"] | {"lag": 0.05}}, "--http", server.url, "--max-calls", 3)

    assert [request[1] for request in server.requests[-2:]] == ["/tag", "/books"]
    assert times[-1] - times[-2] >= 0.05
