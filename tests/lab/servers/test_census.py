"""`onceward census` of saved lists."""

import csv
import itertools
import json
import re
from collections import Counter
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import pytest
from support.commands import HOSTILE
from support.in_process import refusal, report, run
from support.listers import HINTS, SHARED, saved, tool
from support.paths import ROOT

PAGE = ROOT / "docs" / "audit.md"
REAL = sorted(SHARED.glob("*.json"))
real = pytest.mark.skipif(not REAL, reason="needs the saved lists of real servers")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def servers(*lists):
    return [saved(Path(f"{place}.json"), tools) for place, tools in enumerate(lists)]


def sample():
    read = {"readOnlyHint": True, "destructiveHint": True}
    full = dict.fromkeys(HINTS, False)
    return servers(
        [tool("a", **read), tool("b", **read), tool("c", **read), tool("d", **full)],
        [tool("e", destructiveHint=True), tool("f", destructiveHint="yes")],
        [tool("g", title="only a title"), tool("h")],
        [],
    )


@real
def test_the_figures_in_the_docs_match_an_independent_count():
    each = [
        [tuple(map(t.get("annotations", {}).get, HINTS)) for t in json.loads(text)["tools"]]
        for text in map(Path.read_text, REAL)
    ]
    every = [signature for own in each for signature in own]
    hinting = [own for own in each if set(own) != {(None,) * 4}]
    several = [own for own in hinting if len(own) > 1]
    counts = sorted(Counter(every).values(), reverse=True)
    present = [s for s in every if s[1] is not None]
    expected = {
        "servers": len(each),
        "tools": len(every),
        "median_tools": median(map(len, each)),
        "any_hint": sum(s.count(None) < 4 for s in every),
        "all_hints": sum(None not in s for s in every),
        "no_hints": every.count((None,) * 4),
        "signatures": len(counts),
        "top_three_share": sum(counts[:3]) / len(every),
        "destructive_hint.present": len(present) / len(every),
        "destructive_hint.applicable": sum(not s[0] for s in present) / len(every),
        "destructive_hint.true": sum(s[1] and not s[0] for s in present) / len(every),
        "median_dominant_share": median(max(map(own.count, own)) / len(own) for own in hinting),
        "differentiating_share": sum(len(set(own)) > 1 for own in several) / len(several),
    }

    found = report("census", *REAL)

    found |= {f"destructive_hint.{name}": v for name, v in found["destructive_hint"].items()}
    assert {name: found[name] for name in expected} == expected
    assert [top["tools"] for top in found["top_signatures"]] == counts[:10]
    expected |= {f"kinds.{kind}": number for kind, number in found["kinds"].items()}
    published = re.findall(r"\| `([\w.-]+)` \| ([\d.]+%?) \|", PAGE.read_text())
    assert dict(published) == {
        name: f"{value:.1%}" if isinstance(value, float) else str(value)
        for name, value in expected.items()
    }


@real
def test_real_lists_count_alike_in_each_form():
    results = [json.loads(path.read_text()) for path in REAL]
    found = report("census", *REAL)

    assert report("census", *servers(*(result["tools"] for result in results))) == found
    replies = ({"jsonrpc": "2.0", "id": 1, "result": result} for result in results)
    assert report("census", *servers(*replies)) == found


def test_each_figure_of_a_small_sample():
    found = report("census", *sample(), "./0.json")

    assert [top["tools"] for top in found.pop("top_signatures")] == [3, 3, 1, 1]
    assert found == {
        "servers": 4,
        "reached": 4,
        "empty": 1,
        "registry": None,
        "failed": 0,
        "timed_out": 0,
        "refused": 0,
        "pending": 0,
        "tools": 8,
        "median_tools": 2,
        "any_hint": 5,
        "all_hints": 1,
        "no_hints": 3,
        "malformed": 1,
        "signatures": 4,
        "top_three_share": 7 / 8,
        "destructive_hint": {"present": 5 / 8, "applicable": 2 / 8, "true": 1 / 8},
        "median_dominant_share": (3 / 4 + 1 / 2) / 2,
        "differentiating_share": 1.0,
        "kinds": {"read": 0, "harmless": 0, "closed-world": 1, "open-world": 7},
    }


def test_the_kinds_are_those_of_the_audit():
    values = itertools.product((True, False, None), (True, False, None), (True, "yes"), (False, 0))
    hints = [dict(zip(HINTS, four, strict=True)) for four in values]
    tools = [tool(f"{verb}_{n}", **h) for verb in ("get", "pay") for n, h in enumerate(hints)]
    (path,) = servers(tools)

    audited = Counter(found["kind"] for found in report("audit", path, exits=1)["tools"])

    assert report("census", path)["kinds"] == audited and len(audited) == 4


def test_there_are_81_signatures_at_most():
    values = itertools.product((True, False, None, "yes"), repeat=4)
    tools = [tool("t", **dict(zip(HINTS, four, strict=True))) for four in values]

    assert report("census", *servers(tools))["signatures"] == 81


def test_no_tools_give_no_shares():
    assert "No tools." in run("census", *servers([]), "--chart", "c.svg", "--csv", "c.csv").stdout
    found = report("census", "0.json")
    assert found["median_dominant_share"] is found["destructive_hint"]["true"] is None


def test_the_table_and_the_chart_show_the_same_figures():
    printed = run("census", *sample(), "--chart", "chart.svg").stdout

    chart = ElementTree.parse("chart.svg")
    labels = [text.text for text in chart.iterfind("{*}text") if text.text.endswith("%")]
    assert labels[:6] == ["62.5%", "12.5%", "37.5%", "62.5%", "25.0%", "12.5%"]
    assert labels == re.findall(r"(\S+%)$", printed, re.M)
    widths = [float(rect.get("width")) for rect in chart.findall("{*}rect")[1:]]
    bars = zip(widths[1::2], widths[::2], strict=True)
    assert [f"{bar / track:.1%}" for bar, track in bars] == labels


def test_the_csv_has_a_row_for_each_tool_and_no_formula():
    names = ["=1+1", " +1", "-1", "@SUM(A1)", "a;=1", "\t=1", HOSTILE, "\ud800", 'a-b,"é"']
    source = saved(Path("=x.json"), [tool(name, readOnlyHint=False) for name in names])

    run("census", source, *servers([]), "--csv", "out.csv")

    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        heading, *rows, empty = csv.reader(file)
    assert heading == ["server", "outcome", "tool", *HINTS, "why"]
    assert rows[0] == ["'=x.json", "reached", "'=1+1", "false", *["omitted"] * 3, ""]
    assert [row[2] for row in rows[1:6]] == ["' +1", "'-1", "'@SUM(A1)", "a;'=1", "\\t=1"]
    assert rows[-1][2] == names[-1]
    assert all(cell.isprintable() for row in rows for cell in row)
    assert empty[:3] == ["0.json", "reached", ""]


def test_an_output_cannot_replace_an_input():
    (source,) = servers([tool("t")])

    assert "overwritten" in refusal("census", source, "--csv", f"./{source}")
    assert "folder is missing" in refusal("census", source, "--chart", "absent/c.svg")
    assert report("census", source)["tools"] == 1


def test_there_is_no_default_registry():
    assert "either files or --registry" in run("census", exits=2).stderr
