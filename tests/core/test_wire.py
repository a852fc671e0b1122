"""The envelope's parser and seal, and the page that describes them."""

import hmac
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import ROOT

import onceward as ow
from onceward._core.messaging import wire
from onceward._core.records.envelope import Envelope
from onceward._web.api import problems

PAGE = (ROOT / "docs/wire-format.md").read_text(encoding="utf-8")
WRITTEN, *VECTORS = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL))
CREDENTIAL = wire.Credential.read(json.dumps(WRITTEN).encode())
GOOD = VECTORS[0]["envelope"]

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
numbers = st.integers(0, wire.LARGEST_NUMBER)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
envelopes = st.builds(
    Envelope,
    *(texts, texts, numbers, texts, st.just(1), numbers, texts, texts, numbers, texts),
    st.text().map(str.encode),
)


def test_the_vectors_hold_for_the_code_and_for_the_pages_own_words():
    order = re.findall(r"^\d+\. `(\w+)`$", PAGE, re.MULTILINE)
    assert len(order) == 10 and len(VECTORS) == 5
    for vector in VECTORS:
        fields, previous = vector["envelope"], vector["previous"]
        text = "\0".join(["v1", previous, *(str(fields[name]) for name in order)])
        mac = hmac.new(bytes.fromhex(WRITTEN["key"]), text.encode(), "sha256").hexdigest()

        assert (vector["sealed"], fields["payload_digest"]) == (text, f"v1:{mac}")
        assert CREDENTIAL.verifies(wire.parse(json.dumps(fields).encode()), previous)


def test_the_page_lists_every_error():
    listed = {(int(status), code) for status, code in re.findall(r"\| (\d{3}) \| `(\w+)` \|", PAGE)}

    raised = {(status, code) for _, status, code in problems.PROBLEMS}
    assert listed == {*raised, *problems.OF_ROUTING.items(), (500, problems.INTERNAL)}


@quick
@given(envelopes, st.randoms(), st.booleans(), st.sampled_from([None, 2]), st.booleans())
def test_any_spelling_of_an_envelope_reads_the_same(envelope, random, escaped, indent, windows):
    fields = list(json.loads(wire.dump(envelope)).items())
    random.shuffle(fields)
    text = json.dumps(dict(fields), ensure_ascii=escaped, indent=indent) + "\n"
    body = text.replace("\n", "\r\n").encode("utf-8-sig") if windows else text.encode()

    assert wire.parse(body) == wire.parse(wire.dump(envelope)) == envelope


@quick
@given(envelopes, envelopes, st.sets(st.sampled_from(Envelope._fields), min_size=1))
def test_a_seal_fits_one_envelope(envelope, other, names):
    sealed = CREDENTIAL.seal(envelope)
    changed = sealed._replace(**{name: getattr(other, name) for name in names})

    assert CREDENTIAL.verifies(changed) == (changed == sealed)
    assert not CREDENTIAL.verifies(sealed, sealed.payload_digest)


@quick
@given(envelopes, st.integers(0, 16))
def test_text_cannot_move_between_neighbouring_fields(envelope, cut):
    sealed, both = CREDENTIAL.seal(envelope), envelope.event_id + envelope.effect_id
    moved = sealed._replace(event_id=both[:cut], effect_id=both[cut:])

    assert CREDENTIAL.verifies(moved) == (moved == sealed)


@settings(quick, max_examples=300)
@given(
    st.binary()
    | st.builds(
        lambda name, value: json.dumps(GOOD | {name: value}).encode(),
        st.sampled_from([*GOOD, "other"]),
        values | st.floats() | st.text(st.sampled_from("a\0\ud800")),
    )
    | st.builds(
        lambda body, at, length, junk: body[:at] + junk + body[at + length :],
        st.just(json.dumps(GOOD).encode()),
        st.integers(0, 400),
        st.integers(0, 3),
        st.binary(max_size=3),
    )
)
def test_whatever_arrives_is_a_sound_envelope_or_a_clear_error(body):
    try:
        envelope = wire.parse(body)
    except (ow.Invalid, wire.UnknownSchema) as error:
        assert 0 < len(str(error).encode()) < 1000
    else:
        assert list(map(type, envelope)) == list(Envelope.__annotations__.values())
        assert wire.to_seal(envelope._replace(payload=b""), 1, "").count(b"\0") == 11
        assert wire.parse(wire.dump(envelope)) == envelope


@quick
@given(values, st.booleans())
def test_a_payload_reads_as_it_was_written(value, escaped):
    assert wire.value_of(json.dumps(value, ensure_ascii=escaped).encode()) == value


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (json.dumps(GOOD)[:-1] + ', "log_id": 1}', "'log_id' appears twice"),
        (json.dumps(GOOD | {"log_id": True}), "log_id must be a whole number"),
        (json.dumps(GOOD | {"issued_at": 2**53}), "issued_at must be a whole number"),
        (json.dumps(GOOD | {"payload": {}}), "a string that holds JSON"),
        (json.dumps(GOOD | {"extra": 1}), "no field 'extra'"),
        (json.dumps(["\\", *[0.5] * 2000]), "more than 1,000 parts"),
        (json.dumps({"schema_version": 2, '"': [[[[]]]] * 400}), "more than 1,000 parts"),
        ('{"log_id": 1e9999999999999999999999}', "not usable JSON"),
    ],
    ids=["twice", "boolean", "inexact", "object", "extra", "busy", "lists", "exponent"],
)
def test_a_bad_envelope_is_refused_with_the_cause(body, cause):
    with pytest.raises(ow.Invalid, match=cause):
        wire.parse(body.encode())


def test_what_stands_in_a_string_is_no_part_of_the_envelope():
    payload = json.dumps([{'"': ["\\"]}] * 2000)

    assert wire.parse(json.dumps(GOOD | {"payload": payload}).encode()).payload == payload.encode()


def test_digits_can_be_kept():
    payload = b"[0.5, 0.10000000000000001, 1e400]"

    assert wire.value_of(payload, keep_digits=True) == [0.5, "0.10000000000000001", "1e400"]
