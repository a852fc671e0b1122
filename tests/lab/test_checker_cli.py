"""`onceward check` on files as people and other programs write them."""

import json
import re
from pathlib import Path

import pytest
from support.paths import ROOT
from typer.testing import CliRunner

from onceward._cli import cli
from onceward._lab.checker.reader import DEEPEST, LONGEST_LINE

OURS = """\
{"event": "attempt", "at": 1, "effect": "e", "tool": "pay", "workflow": "w"}
{"event": "observe", "at": 2, "effect": "e", "outcome": "confirmed"}
{"event": "required", "workflow": "w", "effect": "e"}
{"event": "commit", "at": 3, "workflow": "w"}
"""
ONCE = '{"event": "externalize", "at": 1.5, "effect": "e"}\n'
WITNESS = '{"event": "witness", "tools": ["pay"]}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(text, *arguments, exits=0, stdin=None):
    Path("h.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
    done = CliRunner().invoke(cli, ["check", "h.jsonl", *arguments], stdin, catch_exceptions=False)
    assert done.exit_code == exits, done.output
    return done


def test_a_finding_points_into_each_file():
    done = check(OURS + WITNESS + ONCE, "-", "--json", stdin="\n" + ONCE, exits=1)
    report = json.loads(done.stdout)
    (finding,) = report["findings"]
    assert [(e["file"], e["line"]) for e in finding["events"]] == [("h.jsonl", 6), ("stdin", 2)]
    assert (report["verdicts"]["A1"], report["events"]["externalize"]) == ("found", 2)


def test_a_long_list_is_not_repeated_in_every_finding():
    ids = [f"e{n}" for n in range(50)]
    events = [{"event": "ask", "workflow": "w", "effect": id} for id in ids]
    events += [{"event": "externalize", "effect": id} for id in ids]
    events += [{"event": "abort", "workflow": "w", "residue": ids}]
    text, profile = "\n".join(map(json.dumps, events)), "--profile=compensation-safe"
    report = json.loads(check(text, profile, "--json", exits=1).stdout)
    abort = report["findings"][-1]["events"][-1]
    assert (abort["residue"], abort["residue_left_out"], report["residue"]) == (ids[:20], 30, ids)
    assert '"residue_left_out": 30' in check(text, profile, exits=1).stdout


def test_it_says_what_it_could_not_see():
    assert re.search(r"A1 .* cannot tell for 1", check(OURS).stdout)
    seen = check(OURS + WITNESS + ONCE).stdout
    assert "cannot tell" not in seen
    assert re.search(r"A6 .* none \(the history has no `depend`\)", seen)


def test_a_profile_on_the_command_line():
    assert re.search(r"A5 .* found 1", check(OURS, "--profile=speculation-safe", exits=1).stdout)
    assert "speculation-safe" in check(OURS, "--profile=speculative", exits=2).stderr


def test_several_profiles_on_the_command_line():
    mediated = "--profile=externally-mediated"
    assert re.search(r"A5 .* not judged without speculation-safe", check(OURS, mediated).stdout)
    both = check(OURS, "--profile=speculation-safe", mediated, "--json", exits=1)
    verdicts = json.loads(both.stdout)["verdicts"]
    assert (verdicts["A5"], verdicts["A7"]) == ("found", "none")


def test_blank_lines_crlf_boms_nulls_and_extra_fields_are_fine():
    more = ONCE.replace("}", ', "instance": null, "x": ' + "[" * 150 + "]" * 150 + "}")
    text = f"\ufeff{OURS}\n  \n\ufeff{WITNESS}{more.strip()}".replace("\n", "\r\n")
    assert check(text, "--json").stdout == check(OURS + WITNESS + ONCE, "--json").stdout


BAD = [
    ('{"event": "commit", "at": 4', "not one JSON object"),
    ("[1]", "not a JSON object"),
    ('{"at": 4}', "lacks `event`"),
    ('{"event": "comit"}', 'unknown event "comit"'),
    ('{"event": []}', "unknown event []"),
    ('{"event": "commit", "at": 4}', "lacks `workflow`"),
    ('{"event": "ask", "workflow": "w"}', "lacks `effect` or `operation`"),
    ('{"event": "commit", "at": 4, "workflow": 7}', "`workflow` must be a string"),
    ('{"event": "commit", "at": 4, "workflow": ""}', "`workflow` must be a string"),
    ('{"event": "commit", "at": "4", "workflow": "w"}', "`at` must be a finite number"),
    ('{"event": "commit", "at": true, "workflow": "w"}', "`at` must be a finite number"),
    ('{"event": "commit", "at": 1e999, "workflow": "w"}', "`at` must be a finite number"),
    ('{"event": "commit", "at": NaN, "workflow": "w"}', "NaN"),
    ('{"event": "commit", "workflow": "w"}', "no `at`, but earlier events have one"),
    ('{"event": "observe", "at": 4, "effect": "e", "outcome": "ok"}', "one of confirmed, failed"),
    ('{"event": "profile", "require": ["compensation_safe"]}', "compensation-safe"),
    ('{"event": "abort", "at": 4, "workflow": "w", "residue": "e"}', "`residue` must be a list"),
    ('{"event": "externalize", "at": 4, "effect": "e", "partial": "no"}', "true or false"),
    ('{"event": "neutralize", "at": 4, "effect": "e", "partial": 1}', "`partial` must be"),
    ('{"event": "witness", "tool": "pay"}', "`tools`, not `tool`"),
    ('{"x": ' + "[" * (DEEPEST + 1) + "]" * (DEEPEST + 1) + "}", "nested deeper"),
    ("x" * (LONGEST_LINE + 1), "longer than the limit"),
    ("\udcff", "not UTF-8"),
]


@pytest.mark.parametrize(("line", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_malformed_line_gets_its_place_and_cause(line, cause):
    done = check(f"{OURS}\n{line}\n{ONCE}".encode(errors="surrogateescape"), exits=2)
    (message,) = done.stderr.splitlines()
    assert message.startswith("Error: h.jsonl:6: ")
    assert cause in message
    assert not done.stdout


@pytest.mark.parametrize("text", ["", "\n", WITNESS])
def test_an_empty_history_is_refused(text):
    assert "nothing to judge" in check(text, "--json", exits=2).stderr


def test_a_file_that_is_missing_or_empty_is_named():
    assert "Cannot read gone.jsonl" in check(OURS, "gone.jsonl", exits=2).stderr
    assert "- holds no event" in check(OURS, "-", stdin="").stderr


def test_users_text_stays_text():
    hostile = json.dumps("[red]x[/] \x1b[2J\x9b31m \u202e\r\nforged")
    found = check(ONCE.replace('"e"', hostile) * 2, exits=1).stdout
    refused = check(f'{{"event": {hostile}}}', exits=2).stderr
    for text in (found, refused):
        assert "[red]x[/]" in text
        assert all(line.isprintable() and line[:6] != "forged" for line in text.split("\n"))


def test_the_example_in_the_docs():
    page = (ROOT / "docs/histories.md").read_text()
    example, shown = re.search(r"```json\n(.*?)```.*?\$ .*?\n(.*?)```", page, re.S).groups()
    assert check(example, exits=1).stdout == shown
