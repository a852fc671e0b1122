"""Which of a provider's rows belong to which effects."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..dedup.dedup import is_business_key
from ..effect.state import Effect
from ..errors import Invalid
from ..records.identity import (
    ERASED,
    canonical,
    effect_stream,
    key_text,
    normal_text,
    plain,
    stand_in,
)
from ..records.types import Json
from ..safety import secrets

_SENT_ID = re.compile(r"(?<![0-9a-f])([0-9a-f]{32}-\d+u?)(?:-r(\d+))?", re.I | re.A)
_WHOLE_NUMBER = re.compile(r"(\d)[.,]0+$")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_PADDED = re.compile(r"0\d+")
_NOISE = re.compile(r"[^0-9a-z]")

AS_GIVEN = "A spreadsheet drops leading zeros, so use the file as the provider gave it"


class Row(NamedTuple):
    """One of the provider's records."""

    place: str  # such as "line 7"
    value: str  # a key, an argument's value, or text that holds the id which was sent
    result: tuple[Json, ...] = ()
    unstorable: str | None = None
    done: bool = True  # or else it shows only that the provider has the request
    partial: bool = False  # it shows that a part was carried out

    @property
    def sent(self) -> tuple[str, int] | None:
        """The effect id in it, and the round."""
        found = _SENT_ID.search(self.value)
        return (found[1].lower(), int(found[2] or 0)) if found else None


class Match(NamedTuple):
    effect: Effect
    rows: Sequence[Row]
    unclear: str = ""  # why its rows cannot be told from those of others


def joined(values: Sequence[Json]) -> str:
    """The text of a key with these parts. Empty if they all are."""
    try:
        return normal_text(key_text("", values))
    except Invalid:
        return ""


def name_of(effect: Effect, arguments: Sequence[str]) -> str:
    """What a row has for it, other than its id: its key, or these arguments. Empty if nothing."""
    if effect.key == ERASED or ERASED in (effect.args or {}).values():
        return ""
    if not arguments:
        return normal_text(effect.key or "") if is_business_key(effect.key) else ""
    args, shown = plain(effect.args), secrets.args_of(effect)
    values = [_at(args, path) for path in arguments]
    if values != [_at(shown, path) for path in arguments]:
        raise Invalid(f"Rows cannot be matched by {', '.join(arguments)}, which holds a secret.")
    return "" if None in values else joined(values)


def _at(value: Json, path: str) -> Json:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def blurred(text: str) -> str:
    """What is left of a value whatever a spreadsheet or a wrong encoding has done to it."""
    return "".join(map(_blurred_part, text.split(":")))


def _blurred_part(text: str) -> str:
    letters = _NOISE.sub("", _WHOLE_NUMBER.sub(r"\1", unicodedata.normalize("NFC", text).lower()))
    digits = _LEADING_ZEROS.sub("", letters)
    if digits.isdigit():
        return digits[:14].ljust(len(digits), "0")  # a spreadsheet rounds to 15 digits
    return digits


class Matcher:
    """Is shown every effect, and keeps those that a row may speak of."""

    def __init__(self, rows: Sequence[Row], arguments: Sequence[str]) -> None:
        self._rows, self._arguments = rows, arguments
        self.ids = {sent[0] for row in rows if (sent := row.sent)}
        self._blurs = {blurred(row.value) for row in rows if row.value}
        self._effects: dict[str, tuple[Effect, str]] = {}

    def add(self, effect: Effect, name: str, needed: bool) -> None:
        """One that is `needed` is kept even if it has no row."""
        if needed or effect.id in self.ids or (name and blurred(name) in self._blurs):
            self._effects[effect.id] = effect, name

    def matches(self) -> tuple[list[Match], list[Row]]:
        """Each effect that was kept with its rows, and the rows that no effect explains."""
        named: dict[str, list[Effect]] = defaultdict(list)
        for effect, name in sorted(self._effects.values(), key=lambda kept: kept[0].created):
            named[name].append(effect)
        by_id: dict[str, list[Row]] = defaultdict(list)
        by_name: dict[str, list[Row]] = defaultdict(list)
        strays = []
        for row in self._rows:
            if row.value and row.value in named:
                by_name[row.value].append(row)
            elif (sent := row.sent) and sent[0] in self._effects:
                by_id[sent[0]].append(row)
            else:
                strays.append(row)
        lookalikes = {blurred(row.value): row for row in strays if row.value}
        stripped = self._stripped(named)
        # A ledger that has lost records does not know the later generations of a key.
        kin = {effect_stream(sent[0]): row for row in strays if (sent := row.sent)}
        found = []
        for name, effects in named.items():
            for effect, rows, unclear in _shared_out(effects, by_name.get(name, [])):
                rows = [*by_id.get(effect.id, ()), *rows]
                if name and not rows and (near := lookalikes.get(blurred(name))):
                    unclear = f"{near.place} has {near.value!r}, which is nearly its {name!r}"
                    unclear += f". {AS_GIVEN}"
                elif (twin := stripped.get(name)) and (by_name.get(name) or by_name.get(twin)):
                    rows, unclear = [], f"its row cannot be told from that of {twin!r}. {AS_GIVEN}"
                elif (
                    effect.quarantined and not rows and (near := kin.get(effect_stream(effect.id)))
                ):
                    unclear = f"{near.place} has a later id, under which it may have been sent"
                found.append(Match(effect, rows, unclear))
        return found, strays

    def _stripped(self, names: Collection[str]) -> dict[str, str]:
        """Pairs such as 007 and 7, both ways, unless a row shows that leading zeros were kept."""
        if any(_PADDED.fullmatch(row.value) for row in self._rows):
            return {}
        pairs = ((name, name.lstrip("0") or "0") for name in names if _PADDED.fullmatch(name))
        twins = {padded: bare for padded, bare in pairs if bare in names}
        return twins | {bare: padded for padded, bare in twins.items()}


def may_stand(effect: Effect) -> bool:
    acted = any(attempt.may_have_acted for attempt in effect.attempts)
    return effect.state != "refused" and bool(acted or effect.outcome or effect.quarantined)


def _shared_out(effects: list[Effect], rows: list[Row]) -> Iterator[Match]:
    """Among effects of one name, such as the generations of a key. The oldest comes first."""
    if len(effects) == 1 or not rows:
        return _counted_out(effects, rows)
    owned = _by_result(effects, rows)
    taken = set(owned.values())
    others = [effect for effect in effects if effect.id not in owned]
    rest = [row for index, row in enumerate(rows) if index not in taken]
    matches = [Match(effect, [rows[owned[effect.id]]]) for effect in effects if effect.id in owned]
    # A result such as "sent" is the same each time, so a row that has it may be a later effect's.
    results = {text for index in taken for text in _texts_of(rows[index])}
    for match in _counted_out(others, rest):
        known = _result_of(match.effect)
        may_own = taken and may_stand(match.effect) and (known is None or known in results)
        why = _shares(rows[0], len(effects)) if may_own and not match.rows else match.unclear
        matches.append(match._replace(unclear=why))
    return iter(matches)


def _by_result(effects: list[Effect], rows: list[Row]) -> dict[str, int]:
    """For each effect, the one row that has its known result, such as the provider's own id.

    One effect is always left, to take the rows that remain.
    """
    having: dict[str | None, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        for text in _texts_of(row):
            having[text].append(index)
    owners: dict[int, str] = {}
    for effect in effects:
        if len(own := having[_result_of(effect)]) == 1 and len(owners) < len(effects) - 1:
            owners.setdefault(own[0], effect.id)
    return {id: index for index, id in owners.items()}


def _result_of(effect: Effect) -> str | None:
    known = plain(effect.result) if effect.outcome == "confirmed" else None
    return None if known is None else canonical(known)


def _texts_of(row: Row) -> set[str]:
    """What `_result_of` may give for its result: as it is, read from a cell, or pruned."""
    forms = (form for result in row.result for form in (plain(result), stand_in(result)))
    return {*map(canonical, forms), *(text for text in row.result if isinstance(text, str))}


def _counted_out(effects: list[Effect], rows: list[Row]) -> Iterator[Match]:
    """Where nothing but their number says whose the rows are."""
    standing = [effect for effect in effects if may_stand(effect)]
    reached = [e for e in effects if may_stand(e) or any(a.seen != "not_sent" for a in e.attempts)]
    rivals = standing if all(effect.outcome for effect in standing) else reached
    if len(rivals) <= 1 or not rows:
        owner = (standing or effects)[-1]
        yield from (Match(effect, rows if effect is owner else []) for effect in effects)
        return
    confirmed = [effect for effect in rivals if effect.outcome == "confirmed"]
    surplus, why = len(rows) - len(standing), _shares(rows[0], len(rivals))
    for effect in effects:
        if surplus > 0 and effect is (confirmed or standing)[-1]:
            yield Match(effect, rows[-surplus - 1 :])
        elif surplus >= 0 and effect.outcome == "confirmed":
            yield Match(effect, [rows[0]._replace(result=())])
        else:
            yield Match(effect, [], why if may_stand(effect) else "")


def _shares(row: Row, effects: int) -> str:
    return f"it shares {row.value!r} with {effects - 1} more, and no row says whose it is"
