"""Each anomaly is caught, each near miss passes, and what cannot be seen is said to be so."""

import itertools
import random

import pytest

from onceward._core.isolation import profiles
from onceward._lab.checker import ANOMALIES, PROFILES, Malformed, check

FIRST_FIELD = {
    **dict.fromkeys(("decide", "commit", "abort"), ("workflow",)),
    **dict.fromkeys(("ask", "required"), ("workflow", "effect")),
    "observe": ("effect", "outcome"),
    "depend": ("effect", "on"),
}


def history(text):
    """`attempt e tool=pay; observe e failed` and so on. `did w e` is a whole confirmed call."""
    events = []
    for kind, *words in (step.split() for step in text.split(";")):
        plain = [word for word in words if "=" not in word]
        named = [word for word in words if "=" in word]
        if kind == "did":
            workflow, id = plain
            events += history(
                f"required {workflow} {id}; attempt {id} {' '.join(named)}; externalize {id};"
                f"observe {id} confirmed"
            )
        elif kind == "undid":
            events += history(
                "compensate {0} by={0}u; attempt {0}u; externalize {0}u; neutralize {0};"
                "observe {0}u confirmed".format(*plain)
            )
        else:
            event = {"event": kind, **dict(zip(FIRST_FIELD.get(kind, ["effect"]), plain))}  # noqa: B905
            for name, value in (word.split("=") for word in named):
                listed = name in ("tools", "residue", "require")
                event[name] = value.split(",") if listed else value == "yes" or value
            events.append(event)
    return events


def witnessed(text):
    return history("witness;" + text)


def runtime_only(text):
    return [e for e in history(text) if e["event"] not in ("externalize", "neutralize")]


SPECULATION = "profile require=speculation-safe;"
MEDIATED = "profile require=externally-mediated;"
R = "resource=r"
PART = "required w e; attempt e; externalize e instance=1 partial=yes;"

CAUGHT = {
    "A1": {
        "a plain retry": "did w e; attempt e; externalize e; commit w",
        "again after its undo": "did w e; undid e; externalize e",
        "a part, then the whole": "ask w e; attempt e; externalize e partial=yes; externalize e",
        "a part, then another instance": PART + "externalize e instance=2",
        "a part twice": PART + "externalize e instance=1 partial=yes",
        "completed twice": PART + "externalize e instance=1; externalize e instance=1",
        "a part removed too late": PART + "externalize e instance=2; neutralize e instance=1",
        "a part half removed": PART + "neutralize e partial=yes; externalize e instance=2",
        "completed, undone and sent again": PART + "externalize e instance=1; neutralize e;"
        "externalize e instance=2",
        "a part after its undo": "did w e; undid e; externalize e partial=yes",
        "under the id of another round": "did w e; attempt e sent_as=e2; externalize e2",
        "two of one operation": "did w e operation=o; did w f operation=o",
        "two that overlapped": "did w e operation=o; did w f operation=o; undid e",
        "the world names them apart": "attempt e operation=x; attempt f operation=x;"
        "externalize e operation=y; externalize f operation=z",
        "named where they are required": "required w e operation=x; required w f operation=x;"
        "externalize e; externalize f",
        "named by a later attempt": "did w e operation=x; attempt e operation=y;"
        "did w f operation=y",
        "one pair under two names": "attempt e operation=x; attempt f operation=x;"
        "externalize e operation=y; externalize f operation=y",
        "the world names the operation": "attempt e operation=x; attempt f operation=y;"
        "externalize e operation=o; externalize f operation=o",
    },
    "A2": {
        "confirmed in vain": "required w e; attempt e; observe e confirmed; commit w",
        "never sent": "required w operation=o; commit w",
        "undone by another": "did w e; ask v e; undid e; abort v; commit w",
        "half applied": "required w e; attempt e; externalize e partial=yes; commit w",
        "half undone": "did w e; neutralize e partial=yes; commit w",
        "completed, then half undone": PART + "externalize e instance=1;"
        "neutralize e instance=1 partial=yes; commit w",
        "no effect of the operation stands": "did v e operation=o; undid e; abort v;"
        "required w operation=o; commit w",
    },
    "A3": {
        "after a timeout": "attempt e; observe e unknown attempt=1; compensate e",
        "in flight": "attempt e; compensate e; observe e confirmed",
        "a later failure says nothing of it": "attempt e; observe e unknown attempt=1; attempt e;"
        "observe e failed attempt=2; compensate e; compensate e",
        "a lookup with no answer": "attempt e; observe e unknown; compensate e",
    },
    "A4": {
        "no undo": "did w e; abort w",
        "an undo that did nothing": "did w e; compensate e by=u; attempt u; observe u confirmed;"
        "abort w",
        "half undone": "did w e; neutralize e partial=yes; abort w",
        "another effect's name keeps only that": "ask w operation=x; ask v operation=y;"
        "attempt e operation=x; externalize e operation=y; neutralize e;"
        "attempt f operation=x; externalize f; abort w",
        "a late commit": "ask w e; attempt e; observe e failed; abort w; externalize e",
        "its undo landed first": "ask w e; attempt e; neutralize e; externalize e; abort w",
        "all who shared it aborted": "did w e operation=o; ask v operation=o; abort v; abort w",
        "residue, under a profile": "profile workflow=w require=compensation-safe;"
        "did w e; abort w residue=e",
        "residue, under a sharer's profile": "profile workflow=v require=compensation-safe;"
        "profile workflow=w require=externally-mediated; did w e; ask v e; abort v;"
        "abort w residue=e",
        "another instance was undone": "ask w e; attempt e; externalize e instance=1;"
        "neutralize e instance=2; abort w",
    },
    "A5": {
        "an offer before a denial": SPECULATION + "did w e; undid e; abort w",
        "early, though it committed": SPECULATION + "did w e; decide w; commit w",
        "an earlier decision had lapsed": SPECULATION + "ask v operation=o; decide v; abort v;"
        "did w e operation=o; commit w",
        "the lapsed one had no profile": "profile workflow=w require=speculation-safe; ask v e;"
        "decide v; abort v; did w e",
        "only an earlier attempt was covered": SPECULATION + "decide v; attempt e workflow=v;"
        "abort v; did w e",
        "after its own abort": SPECULATION + "decide w; abort w; did w e; undid e",
        "while still open": "profile workflow=w require=speculation-safe; did w e",
        "a later profile adds to it": SPECULATION + MEDIATED + "did w e",
    },
    "A6": {
        "a room from a losing branch": "did v room; did w mail; depend mail room; undid room;"
        "abort v; commit w",
        "undone after the commit": "did v e; depend workflow=w on=e; commit w; undid e; abort v",
        "through others, in a circle": "did v e; did u f; did w g; depend g f; depend f e;"
        "depend f g; undid e; abort v; commit w",
        "on what never happened": "attempt e; did w f; depend f e; commit w",
    },
    "A7": {
        "two publishers": MEDIATED + f"did w e {R}; did v f {R}; commit w; commit v",
        "before the undo ended": MEDIATED + f"did w e {R}; decide w; did v f {R}; undid e; abort w",
        "decided, but still unknown": MEDIATED + f"ask w e; decide w; attempt e {R};"
        f"observe e unknown; did v f {R}; externalize e; observe e confirmed; commit w",
        "different groups": MEDIATED + f"did w e {R}; did v f {R}; commute e group=a;"
        "commute f group=b",
        "only the holder has the profile": "profile workflow=w require=externally-mediated;"
        f"did w e {R}; did v f {R}",
    },
    "A8": {
        "a withdrawn offer": "did w e; react e by=supplier; undid e; abort w",
        "a reaction that comes late": "did w e; undid e; abort w; react e",
    },
}

NEAR_MISSES = {
    "A1": {
        "a deduplicated retry": "did w e; attempt e; observe e confirmed; commit w",
        "a new generation": "did w e operation=o; undid e; abort w; did v f operation=o; commit v",
        "a part completed": PART + "externalize e instance=1; commit w",
        "a part removed, and sent again": PART + "neutralize e instance=1; attempt e;"
        "externalize e instance=2; commit w",
        "a part half removed, then completed": PART + "neutralize e partial=yes;"
        "externalize e instance=1; commit w",
        "a late part removed": "did w e; undid e; externalize e partial=yes; neutralize e",
        "two operations": "did w e operation=o; did w f operation=p; commit w",
    },
    "A2": {
        "the world has another name for it": "required w operation=x; attempt e operation=x;"
        "externalize e operation=y; commit w",
        "an excused refusal": "ask w e; attempt e; observe e failed; commit w",
        "still open": "required w e; attempt e",
        "under the id of another round": "required w e; attempt e sent_as=e2; externalize e2;"
        "commit w",
        "a later generation stands": "did v e operation=o; undid e; abort v; did u f operation=o;"
        "required w operation=o; commit w",
    },
    "A3": {
        "found first": "ask w e; attempt e; observe e unknown attempt=1; externalize e;"
        "observe e confirmed source=lookup; undid e; abort w",
        "a re-send confirmed it": "ask w e; attempt e; observe e unknown attempt=1; attempt e;"
        "externalize e; observe e confirmed attempt=2; undid e; abort w",
        "ruled out": "ask w e; attempt e; attempt e; observe e failed; compensate e",
        "a late reply after a vain lookup": "ask w e; attempt e; observe e unknown;"
        "observe e failed attempt=1; compensate e",
    },
    "A4": {
        "undone": "did w e; undid e; abort w",
        "undone in two steps": "did w e; neutralize e partial=yes; undid e; abort w",
        "a sharer is open": "did w e; ask v e; abort w",
        "a sharer committed": "did w e operation=o; ask v operation=o; abort w; commit v",
        "reported residue": "did w e; abort w residue=e",
        "another workflow's profile": "profile workflow=v require=compensation-safe; did v f;"
        "did w e; abort w residue=e",
    },
    "A5": {
        "staged": SPECULATION + "decide w; did w e; commit w",
        "staged, and undone after a refusal": SPECULATION + "decide w; did w e; undid e; abort w",
        "a sharer aborted only later": SPECULATION + "ask v operation=o; ask u operation=o;"
        "decide v; decide u; abort u; did w e operation=o; abort v",
        "decided anew": SPECULATION + "ask v e; decide v; abort v; decide w; did w e",
        "a reservation": SPECULATION + "did w e provisional=yes; undid e; abort w",
        "sent early in vain": SPECULATION + "ask w e; attempt e; abort w",
        "the early attempt was not sent": SPECULATION + "attempt e; observe e failed attempt=1;"
        "decide w; did w e; commit w",
        "its sender has other profiles": "profile workflow=w require=speculation-safe;"
        "profile workflow=v require=compensation-safe,externally-mediated; did v e; ask w f",
        "another workflow's effect": "profile workflow=w require=speculation-safe; did v e;"
        "ask w e; commit w",
    },
    "A6": {
        "it survived": "did v e; did w f; depend f e; commit v; commit w",
        "both aborted": "did v e; did w f; depend f e; undid f; undid e; abort v; abort w",
        "the other way round": "did v e; did w f; depend e f; undid e; abort v; commit w",
        "the dependent was refused": "did v e; ask w f; attempt f; observe f failed; depend f e;"
        "undid e; abort v; commit w",
    },
    "A7": {
        "in turn": MEDIATED + f"did w e {R}; commit w; did v f {R}; commit v",
        "after the decision": MEDIATED + f"did w e {R}; decide w; did v f {R}; commit w",
        "after the abort": MEDIATED + f"did w e {R}; undid e; abort w; did v f {R}",
        "residue that a retry takes up": MEDIATED + f"did w e {R}; did w f {R};"
        f"abort w residue=e,f; did v g {R}; commit v; ask u e; commit u",
        "one workflow": MEDIATED + f"did w e {R}; did w f {R}",
        "one workflow, after another gave up": MEDIATED + f"ask v f; abort v; did w e {R};"
        f"did w f {R}",
        "only a third has the profile": "profile workflow=u require=externally-mediated; ask u g;"
        f"profile require=compensation-safe; did w e {R}; did v f {R}",
        "two resources": MEDIATED + f"did w e {R}; did v f resource=s",
        "one group": MEDIATED + f"did w e {R} tool=add; did v f {R}; commute tool=add group=a;"
        "commute f group=a",
        "the first never went out": MEDIATED + f"ask w e; attempt e {R}; did v f {R}",
    },
    "A8": {
        "the offer stands": "did w e; react e; commit w",
        "nobody reacted": "did w e; did v f; react f; undid e; abort w",
    },
}

PROVED_BY_THE_RUNTIME = {
    "A1": {"two confirmed": "did w e operation=o; did w f operation=o"},
    "A2": {
        "refused": "required w e; attempt e; observe e failed attempt=1; commit w",
        "undone": "did w e; undid e; commit w",
    },
    "A3": CAUGHT["A3"],
    "A4": {
        "no undo": "did w e; abort w",
        "a refused undo": "did w e; compensate e by=u; attempt u; observe u failed; abort w",
    },
    "A5": CAUGHT["A5"],
    "A6": {"undone": CAUGHT["A6"]["a room from a losing branch"]},
    "A7": CAUGHT["A7"],
    "A8": CAUGHT["A8"],
}


def cases(table):
    rows = [
        pytest.param(anomaly, text, id=f"{anomaly} {name}")
        for anomaly, texts in table.items()
        for name, text in texts.items()
    ]
    return pytest.mark.parametrize(("anomaly", "text"), rows)


@cases(CAUGHT)
def test_is_caught_with_the_few_events_that_show_it(anomaly, text):
    events = witnessed(text)
    report = check(events)
    (finding,) = report.findings
    assert (finding.anomaly, report.verdicts[anomaly]) == (anomaly, "found")
    assert report.counts == {name: name == anomaly for name in ANOMALIES}
    assert 2 <= len(finding.events) <= 6
    assert finding.events == [events[place] for place in finding.places]


@cases(NEAR_MISSES)
def test_a_near_miss_passes(anomaly, text):
    report = check(witnessed(text))
    assert (report.findings, report.verdicts[anomaly]) == ([], "none")


@cases(PROVED_BY_THE_RUNTIME)
def test_needs_no_witness_where_the_runtime_admits_it(anomaly, text):
    assert [finding.anomaly for finding in check(runtime_only(text)).findings] == [anomaly]


@cases(NEAR_MISSES)
def test_a_missing_witness_accuses_nobody(anomaly, text):
    assert check(runtime_only(text)).findings == check(history(text)).findings == []


def test_a_finding_names_its_effects_workflows_and_proof():
    (finding,) = check(witnessed(CAUGHT["A6"]["a room from a losing branch"])).findings
    assert (finding.effects, finding.workflows) == (["mail", "room"], ["w"])
    assert [(e["event"], e.get("effect")) for e in finding.events] == [
        ("externalize", "room"),
        ("externalize", "mail"),
        ("depend", "mail"),
        ("neutralize", "room"),
        ("commit", None),
    ]


def test_without_a_witness_it_cannot_tell():
    text = f"did w e {R} provisional=yes; commit w; did v f; depend f e; commit v;"
    report = check(runtime_only(text + "ask u g; attempt g; abort u"), *PROFILES)
    assert report.cannot_tell == dict(zip(ANOMALIES, (3, 2, 0, 1, 1, 1, 1, 3), strict=True))
    assert [name for name, verdict in report.verdicts.items() if verdict == "none"] == ["A3"]


def test_a_witness_speaks_only_for_its_tools():
    text = "witness tools=pay; did w e tool=pay; required w f; attempt f tool={}; commit w"
    assert check(history(text.format("mail"))).verdicts["A2"] == "cannot tell"
    assert check(history(text.format("pay"))).verdicts["A2"] == "found"


def test_what_nobody_sent_is_covered_if_its_tool_is_or_all_that_was_sent():
    text = "witness tools=pay; did w e tool={}; required w operation=o {}; commit w"
    for sent, named, verdict in [
        ("pay", "", "found"),
        ("mail", "", "cannot tell"),
        ("mail", "tool=pay", "found"),
        ("pay", "tool=mail", "cannot tell"),
    ]:
        assert check(history(text.format(sent, named))).verdicts["A2"] == verdict


def test_the_worlds_side_alone_clears_no_runtime():
    verdicts = check(witnessed("externalize e"), "speculation-safe").verdicts
    assert [verdicts[name] for name in ("A2", "A3", "A4", "A5")] == ["cannot tell"] * 4


def test_an_empty_history_is_no_clean_bill():
    assert set(check(history("witness"), *PROFILES).verdicts.values()) == {"cannot tell"}


@pytest.mark.parametrize(
    "chosen", [chosen for n in range(5) for chosen in itertools.combinations(PROFILES, n)], ids=str
)
def test_each_profile_stands_alone_as_it_does_in_the_runtime(chosen):
    events = witnessed("did w e resource=r; did v f resource=r; abort w residue=e")
    forbidden = {name for profile in chosen for name in profiles.PROFILES[profile]}
    otherwise = {"A4": "none", "A5": "not judged", "A7": "not judged"}
    declared = [{"event": "profile", "require": [*chosen]}, *events]
    for report in (check(events, *chosen), check(declared), check(declared, *chosen, *chosen)):
        for name, verdict in otherwise.items():
            assert report.verdicts[name] == ("found" if name in forbidden else verdict)
        assert report.residue == ["e"]


def test_the_profile_of_a_workflow_that_did_nothing_judges_nothing():
    report = check(witnessed("profile workflow=typo require=speculation-safe; did w e"))
    assert report.verdicts["A5"] == "not judged"


@pytest.mark.parametrize(
    "text", ["commute e group=a; commute e group=b", "attempt e sent_as=x; attempt f sent_as=x"]
)
def test_a_contradiction_is_refused(text):
    with pytest.raises(Malformed):
        check(history(text))


@cases({name: {**CAUGHT[name], **NEAR_MISSES[name]} for name in ANOMALIES})
def test_neither_the_order_of_timed_lines_nor_the_worlds_clock_matters(anomaly, text):
    events, chance = witnessed(text), random.Random(text)
    expected = check(events)
    for skew in (-1000, 0, 1000):
        timed = [
            {**event, "at": at + skew * (event["event"] in ("externalize", "neutralize", "react"))}
            for at, event in enumerate(events)
        ]
        chance.shuffle(timed)
        report = check(timed)
        assert (report.counts, report.cannot_tell) == (expected.counts, expected.cannot_tell)


def test_an_effect_is_compared_under_each_of_its_operations():
    text = "did w e operation=x; did w f operation=y; attempt g operation=x;"
    findings = check(witnessed(text + "externalize g operation=y")).findings
    assert [finding.effects for finding in findings] == [["e", "g"], ["f", "g"]]


def test_many_operations_are_refused_only_with_as_many_sendings():
    names = ";".join(f"ask w {id} operation=o{n}" for n in range(101) for id in "ef")
    assert check(witnessed(f"{names}; externalize e; externalize f")).counts["A1"] == 1
    for again in ("; attempt e", "; externalize e; neutralize e"):
        with pytest.raises(Malformed, match="over 100"):
            check(witnessed(names + again * 101))


def test_a_chain_of_dependencies_may_be_longer_than_the_stack():
    links = ";".join(f"externalize e{n + 1}; depend e{n + 1} e{n}" for n in range(3000))
    (finding,) = check(witnessed(f"{links}; ask w e3000; commit w")).findings
    assert finding.effects == ["e3000", "e0"]
    assert len(finding.events) == 4


def test_a_busy_resource_is_judged_as_by_comparing_every_pair():
    chance = random.Random(7)
    for _ in range(150):
        bound = set(chance.sample("abcd", chance.choice((2, 4))))
        # Most share a workflow or a group, so that the one conflict is easy to lose among them.
        calls = [
            (chance.choices("abcd", (8, 3, 1, 1))[0], chance.choices("xyz", (8, 3, 1))[0])
            for _ in range(16)
        ]
        known = [chance.randrange(n, len(calls)) for n in range(len(calls))]
        steps = [f"profile workflow={w} require=externally-mediated" for w in sorted(bound)]
        steps += [f"decide {w}" for w in "abcd"]
        for n, (workflow, group) in enumerate(calls):
            steps += [f"ask {workflow} e{n}; commute e{n} group={group}; attempt e{n} resource=r"]
            steps += [f"externalize e{n}"]
            steps += [f"observe e{m} confirmed" for m in range(n + 1) if known[m] == n]
        expected = {
            f"e{n}"
            for (m, (w, g)), (n, (v, h)) in itertools.combinations(enumerate(calls), 2)
            if known[m] >= n and w != v and g != h and bound & {w, v}
        }
        findings = check(witnessed(";".join(steps))).findings
        assert {finding.effects[1] for finding in findings} == expected


def test_its_own_copy_of_the_anomalies_is_that_of_the_rules():
    assert profiles.ANOMALIES == ANOMALIES
