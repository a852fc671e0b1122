"""The format of contracts: mistakes, pins, and the shipped files."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest
from support.counter import result
from support.paths import ROOT

import onceward as ow
from onceward._contracts import files, reading
from onceward._contracts.choice import choose
from onceward._contracts.format import ContractFile, Finder, ToolContract
from onceward._contracts.pins import pin

DOCS = ROOT / "docs"
CALL = {"tool": "get"}


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.json").write_text(text, encoding=encoding, newline="")
    return files.load("c.json", tmp_path)


@pytest.mark.parametrize(
    ("terms", "told"),
    [
        ({"dedupe_for": 5}, "at tools.pay.dedupe_for: there is no such setting"),
        ({"idempotent": "yes"}, "at tools.pay.idempotent: Input should be a valid boolean"),
        ({"timeout": 0}, "at tools.pay.timeout: Input should be greater than 0"),
        ({"lookup": CALL}, "at tools.pay.lookup.found: it is missing"),
        ({"undo": "refund"}, "at tools.pay.undo: it must be an object"),
        ({"resource": "arg.path"}, "at tools.pay.resource: 'arg' is none of args, id"),
        ({"resource": "args."}, "at tools.pay.resource: it is not JMESPath"),
        ({"resource": "lower(args.a)"}, "JMESPath has no function lower()"),
        ({"approval": "args.cents > limit"}, "at tools.pay.approval: 'limit' is none of"),
        ({"replies": {"refused": "!reply.isError"}}, "Write !(a.b)"),
        ({"undo": {**CALL, "arguments": {"all": "true"}}}, "undo.arguments.all: 'true' is none"),
        ({"expires_in": 5}, "at tools.pay: a reservation has expires_in, confirm and cancel"),
        ({"read_only": True, "undo": CALL}, "a read_only tool changes nothing"),
        ({"commutes": "sums"}, "so it needs one"),
    ],
)
def test_a_mistake_gets_its_place_and_cause(tmp_path, terms, told):
    with pytest.raises(ow.Invalid, match=re.escape(told)) as caught:
        load(tmp_path, json.dumps({"format": 1, "tools": {"pay": terms}}))
    assert "c.json" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('{"format": 1,\n "tools": {},}', "line 2, column"),
        ('{"format": 1, "tools": {"a": {}, "a": {}}}', "'a' appears twice"),
        ('{"format": 1, "tools": {"a": {"wait": NaN}}}', "JSON has no NaN"),
        ('{"format": 2, "tools": {}}', "at format"),
        ("[]", "at the top: it must be an object"),
        ("[" * 200 + "]" * 200, "nested deeper"),
        ("[" * 100_000, "nested deeper"),
        (" " * ((1 << 20) + 1), "larger than the limit"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_refused(tmp_path, text, told):
    with pytest.raises(ow.Invalid, match=re.escape(told)):
        load(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_the_same(tmp_path, encoding):
    text = (files.SHIPPED / "filesystem.json").read_text().replace("\n", "\r\n")
    assert load(tmp_path, text, encoding) == files.load("filesystem")


def test_fields_inside_a_projection_are_not_taken_for_names():
    ToolContract(resource="sort_by(args.items[?kind == 'a'], &name)[].name | join(',', @)")


def test_a_pin_ignores_prose_and_nothing_else():
    def tool(**properties):
        return {"name": "a", "inputSchema": {"type": "object", "properties": properties}}

    text = {"type": "string"}
    assert pin(tool(a=text)) == pin(tool(a={**text, "description": "A.", "title": "A"}))
    different = [
        *(tool(a=text), tool(a={"type": "number"}), tool(a=text, description=text)),
        *(tool(a={"default": {"title": title}}) for title in "xy"),
        tool(a=text) | {"outputSchema": {"type": "object"}},
    ]
    assert len({*map(pin, different)}) == len(different)


def test_a_contract_that_does_not_fit_says_why():
    listed = {"pay": {"inputSchema": {"properties": {"order": {}}}}}
    pinned = {"pin": pin(listed["pay"])}

    def misfit(**terms):
        return choose("pay", listed, {"pay": ToolContract.model_validate(terms)}).misfit

    assert misfit(**pinned, key=["order"]) is None
    assert "has no pin" in misfit() and pinned["pin"] in misfit()
    assert "names ordre" in misfit(**pinned, key=["ordre"])
    assert "calls refund" in misfit(**pinned, undo={"tool": "refund"})


@pytest.mark.parametrize(
    ("hints", "reads"),
    [
        ({"readOnlyHint": True}, True),
        ({"readOnlyHint": "yes"}, False),
        ({"readOnlyHint": True, "destructiveHint": True}, False),
        (None, False),
    ],
)
def test_only_a_plain_hint_makes_a_read(hints, reads):
    assert choose("a", {"a": {"annotations": hints}}, {}).contract.read_only is reads


def test_a_reply_that_fits_two_rules_or_none_proves_nothing():
    finder = Finder(tool="get", found="reply.json > `0`", absent="reply.json < `2`")
    seen = [reading.of_finder(finder, result(reply), {}).seen for reply in (2, 0, 1, "none")]
    assert seen == ["confirmed", "absent", "unknown", "unknown"]


def test_the_published_schema_is_current_and_takes_the_shipped_files_and_the_examples():
    schema = json.loads((DOCS / "contract.schema.json").read_text())
    printed = subprocess.check_output([sys.executable, "-m", "onceward", "audit", "--schema"])
    assert schema == json.loads(printed)
    examples = re.findall(r"```json\n(.*?)```", (DOCS / "contracts.md").read_text(), re.S)
    shipped = [path.read_text() for path in files.SHIPPED.iterdir()]
    assert len(shipped) == 3 and examples
    for text in (*shipped, *examples):
        jsonschema.validate(json.loads(text), schema)
        ContractFile.model_validate_json(text)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"format": 1, "tools": {"a": {"undo": {}}}}, schema)


@pytest.mark.parametrize(
    ("hints", "harmless"),
    [({}, True), ({"idempotentHint": False}, False), ({"destructiveHint": True}, False)],
)
def test_a_hint_outweighs_a_name_like_a_read(hints, harmless):
    listed = {"get_ticket": {"name": "get_ticket", "annotations": hints}}

    assert choose("get_ticket", listed, {}).harmless == harmless
