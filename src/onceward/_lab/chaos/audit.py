"""Judges a cycle's deals for what the checker cannot know, and counts what they went through.

- lost_update: an account does not list exactly the writes to it that still stand.
- left_over: a deal committed, and an effect of a losing branch or a failed nested workflow stands.
- over_budget: a trip that its check was to veto has paid.
- unapproved: an effect arrived before its approval, after a denial, or without the correction.
"""

from collections import Counter
from collections.abc import Iterator

from ..._core.history import workflow_name
from ..._core.records.identity import effect_id_in
from . import terms
from .blows import Dealt
from .books import Books, Event
from .deals import ACCOUNTS, CORRECTED_TO, NESTED, PROFILES, ROOMS, STRICT, VAN, Deal, Scene
from .judge import Evidence, Result
from .outcomes import FAILURES
from .provider import operation

VIOLATIONS = ("lost_update", "left_over", "over_budget", "unapproved")
CASES = ("A5", "A6", "A7", "A8")

# The runtime's own records tell of these, since the provider sees nothing of them.
_IN_THE_LEDGER = {
    "effect staged": "staged",
    "write found stale": "stale",
    "dependency on uncommitted work": "depends",
    "approved": "approved",
    "denied": "denied",
}
STRUCK = "deal struck in flight"
FEATURES = (
    *_IN_THE_LEDGER,
    *("approved with a correction", "check passed", "check vetoed"),
    *("reservation confirmed", "reservation cancelled", "reservation lapsed"),
    *("branch won", "branch undone", "nested workflow committed", "nested workflow undone"),
    *("read-modify-write", "deadlock broken", "commuting side by side", "effect shared"),
    *("aborted with its premise", "outsider reacted", "visible effect kept back"),
    *("undo verified", "undo found hollow", STRUCK),
)


def _runs(deal: Deal, evidence: Evidence) -> list[str]:
    """The names of its runs in a history. Each retry is one."""
    rows = (row for row in evidence.log if row["workflow"] == deal.workflow_id)
    count = sum(row["route_status"] == "begun" for row in rows)
    return [workflow_name(terms.APP, deal.workflow_id, run + 1) for run in range(count)]


def _needed(deal: Deal, evidence: Evidence) -> list[str]:
    """The operations that must stand, if it has committed."""
    status = evidence.statuses.get(deal.workflow_id)
    needs = deal.needs(status.result) if status and status.state == "committed" else []
    return [operation(terms.tool(deal.kind, step), item) for step, item in needs]


def declarations(books: Books, evidence: Evidence) -> Iterator[Event]:
    """What the harness knows of the deals, so that no verdict rests on the runtime's saying it."""
    for kind in terms.KINDS:
        yield {"event": "commute", "tool": terms.tool(kind, terms.TIP), "group": "tips"}
    standing = {event["operation"]: event["effect"] for event in books.standing(books.done)}
    for deal in books.deals:
        yield from _premises_of_the_van(deal, books, evidence)
        runs = _runs(deal, evidence)
        for run in runs:
            yield {"event": "profile", "workflow": run, "require": list(PROFILES[deal.manner])}
        for name in _needed(deal, evidence):
            # The operation would also take in the effect that an earlier run has undone.
            what = {"effect": standing[name]} if name in standing else {"operation": name}
            yield {"event": "required", "workflow": runs[-1], **what}


def _premises_of_the_van(deal: Deal, books: Books, evidence: Evidence) -> Iterator[Event]:
    """It rests on the hall of whoever first asked for it. The provider cannot tell who that was."""
    intents = (row for row in evidence.log if row["route_status"] == "intent")
    own = {row["effect_id"] for row in intents if f'"{deal.workflow_id}"' in row["payload"]}
    for van in (event for event in books.of(deal) if event["item"] == VAN):
        if effect_id_in(van["effect"]) in own:
            for hall in books.on(deal.id):
                yield {"event": "depend", "effect": van["effect"], "on": hall["effect"]}


def deals(result: Result, books: Books, evidence: Evidence, dealt: list[Dealt]) -> None:
    outcomes = books.outcomes(evidence.statuses)
    for deal, (outcome, *cause) in outcomes.items():
        if outcome in FAILURES:
            problem = f"{deal.workflow_id} is {outcome}: {evidence.story(deal.workflow_id)}"
            result.fail(problem, "scenes", deal.scene, outcome)
        else:
            result.add("scenes", deal.scene, outcome)
        if cause:
            result.add(f"deals_{outcome}", *cause)
        for violation, problem in _violations(deal, books, evidence):
            result.fail(f"{deal.workflow_id}: {problem}", "violations", violation)
        for feature, times in _features(deal, (outcome, *cause), books, evidence).items():
            result.add("features", feature, by=times)
        calls = [call for call in books.records.calls if deal.owns(call.order)]
        result.add("features", STRUCK, by=any(blow.met(calls) for blow in dealt))
    for account in ACCOUNTS:
        standing = sorted(event["instance"] for event in books.standing(books.on(account)))
        if (listed := sorted(books.records.accounts.get(account, ()))) != standing:
            problem = f"{account} lists the receipts {listed}, and those that stand are {standing}."
            result.fail(problem, "violations", "lost_update")
    kinds = Counter(row["route_status"] for row in evidence.log if _is_of_a_deal(row, books))
    for feature, kind in _IN_THE_LEDGER.items():
        result.add("features", feature, by=kinds[kind])
    result.add(
        "features", "commuting side by side", by=f"{Scene.TIPS}: written" in books.records.met
    )
    for anomaly, cases in _cases(books, outcomes).items():
        result.add("cases", anomaly, by=cases)


def _is_of_a_deal(row: Event, books: Books) -> bool:
    """The saga stages too."""
    ids = (deal.workflow_id for deal in books.deals)
    return bool(row["route_status"] != "staged" or row["workflow"] in ids)


def _violations(deal: Deal, books: Books, evidence: Evidence) -> Iterator[tuple[str, str]]:
    done = books.of(deal)
    standing = books.standing(done)
    # To the checker, a losing branch is a part of a workflow that has committed.
    if needed := _needed(deal, evidence):
        for name in sorted({event["operation"] for event in standing} - {*needed}):
            yield "left_over", f"it committed, and {name} stands, which it had discarded."
    if "over budget" in deal.twists and any(e["item"] == deal.item("bill") for e in done):
        yield "over_budget", "it paid, though its check was to veto that."
    for event in (event for event in done if event["cents"] >= terms.NEEDS_APPROVAL):
        item = event["item"]
        early = event["at"] < books.records.signed.get(item, float("inf"))
        denied = "denied" in deal.twists and item == deal.item("bill")
        if early or denied or (event["cents"] == CORRECTED_TO) != ("corrected" in deal.twists):
            yield "unapproved", f"{item} went out for {event['cents']} with no approval of that."


def _features(
    deal: Deal, outcome: tuple[str, ...], books: Books, evidence: Evidence
) -> dict[str, int]:
    done, committed = books.of(deal), outcome == ("committed",)

    def of(*steps: str) -> list[Event]:
        return [event for event in done if terms.step_of(event["tool"]) in steps]

    def gone(events: list[Event]) -> list[Event]:
        return [books.gone[e["instance"]] for e in events if e["instance"] in books.gone]

    ended, offers = gone(of(*terms.RESERVATIONS)), of(terms.OFFER)
    lapsed = sum("lapsed" in event for event in ended)
    rooms = [event for event in of(terms.SEAT) if event["item"].endswith(ROOMS)]
    nested = evidence.statuses.get(f"{NESTED}:{deal.id}")
    undone = {event["effect"] + "u" for event in gone(done)}
    verified = (row for row in evidence.log if row["route_status"] == "verified")
    return {
        "approved with a correction": sum(event["cents"] == CORRECTED_TO for event in done),
        "check passed": deal.function == "trip" and committed,
        "check vetoed": "vetoed" in outcome,
        "reservation confirmed": sum(event["tool"].endswith(terms.CONFIRM) for event in done),
        "reservation cancelled": len(ended) - lapsed,
        "reservation lapsed": lapsed,
        "branch won": deal.function == "party" and committed,
        "branch undone": len(gone(rooms)) if committed else 0,
        "nested workflow committed": nested is not None and nested.state == "committed",
        "nested workflow undone": nested is not None and nested.state == "aborted",
        "read-modify-write": len(books.standing(of(terms.POST))) if committed else 0,
        "deadlock broken": len(_runs(deal, evidence)[1:]),
        "effect shared": deal.function == "follow" and any(e["item"] == VAN for e in done),
        "aborted with its premise": "premise_lost" in outcome,
        "outsider reacted": len(offers),
        "visible effect kept back": (
            deal.function in ("party", "hire") and outcome[0] == "aborted" and not offers
        ),
        "undo verified": len(undone & {row["effect_id"] for row in verified}),
        "undo found hollow": "residue" in outcome,
    }


def _cases(books: Books, outcomes: dict[Deal, tuple[str, ...]]) -> dict[str, int]:
    """How many things the checker had to judge, by the provider's records alone."""
    strict = [event for deal in books.deals if deal.manner == STRICT for event in books.of(deal)]
    committed = (deal for deal, outcome in outcomes.items() if outcome == ("committed",))
    kept = {event["effect"] for deal in committed for event in books.of(deal)}
    shared = (books.on(account) for account in ACCOUNTS)
    return {
        "A5": sum(terms.step_of(event["tool"]) not in terms.RESERVATIONS for event in strict),
        "A6": sum(e["event"] == "depend" and e["effect"] in kept for e in books.events),
        "A7": sum(len(on) for on in shared if len({event["item"] for event in on}) > 1),
        "A8": sum(event["event"] == "react" for event in books.events),
    }
