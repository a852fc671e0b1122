"""Whether a record has the text that stands for a person, and in what role."""

import html
import json
import re
import unicodedata
from collections.abc import Iterator
from enum import IntEnum
from urllib.parse import quote, quote_plus

from ..._core.errors import Invalid
from ..._core.records.identity import is_stand_in, shorten
from ..._core.records.types import Json
from ..find import terms

SHORTEST = 3

# The fields of records that hold what a program gave, whatever the names inside are.
_VALUES = frozenset(("args", "result", "value", "payload", "original", "error", "replaced"))
# Those that name another workflow, or who decided.
_WHO = frozenset(
    (
        *("by", "decided_by", "corrected_by", "accepted_by", "members", "sender", "askers"),
        *("checked_in", "parent", "on", "to", "holders", "queue"),
    )
)
# Those that come from the code or the runtime.
OURS = frozenset(
    (
        *("app", "contract", "policy", "phase", "state", "outcome", "seen", "hook", "proof"),
        *("marks", "after", "ledger", "archive", "erasure"),
    )
)

_LETTER = r"[^\W\u2e80-\ud7ff]"  # Chinese, Japanese and Korean put nothing around a name
_WORD = re.compile(r"[\w.+@-]*")


class Role(IntEnum):
    NONE = 0
    MENTION = 1  # only in the name of somebody or something else
    OWN = 2


class Text:
    """It is found as a whole word, so that one address or number is not taken for a longer one."""

    def __init__(self, typed: str) -> None:
        terms.sought(typed)  # which refuses what is empty or too long
        given = typed.strip()
        escaped = (quote(given, safe=""), quote_plus(given), json.dumps(given)[1:-1])
        spellings = {*map(_folded, (given, *escaped, html.escape(given))), terms.of(given)}
        if len(terms.of(given)) < SHORTEST:
            raise Invalid(
                f"{shorten(typed)!r} is too short to stand for one person. Give an email address "
                f"or an id of at least {SHORTEST} characters."
            )
        self._anywhere = re.compile(either := "|".join(map(re.escape, sorted(spellings))))
        before, after = f"(?<!{_LETTER})(?<!{_LETTER}[.+-])", f"(?![.+@-]?{_LETTER})"
        self._whole = re.compile(f"{before}(?:{either}){after}")

    def is_in(self, value: Json) -> bool:
        if value is None or isinstance(value, bool) or is_stand_in(value):
            return False
        return bool(self._whole.search(_folded(value if isinstance(value, str) else repr(value))))

    def role_in(self, body: dict[str, Json]) -> Role:
        found = (role for role, leaf in leaves(body) if self.is_in(leaf))
        return max(found, default=Role.NONE)

    def longer_words_in(self, body: dict[str, Json]) -> Iterator[str]:
        """Those that have it as a part, and so may or may not be the same person's."""
        for text in (_folded(leaf) for _, leaf in leaves(body) if isinstance(leaf, str)):
            for found in self._anywhere.finditer(text):
                if not self._whole.match(text, found.start()):
                    start = _word_at(text[max(found.start() - 60, 0) : found.start()][::-1])[::-1]
                    yield (start + found[0] + _word_at(text[found.end() :][:60])).strip(".-")


def leaves(
    tree: Json, role: Role = Role.OWN, is_value: bool = False
) -> Iterator[tuple[Role, Json]]:
    """Each text in a record's body, and each number in a program's value."""
    if isinstance(tree, dict):
        for name, item in tree.items():
            if is_value or role is Role.MENTION:
                yield role, name
                yield from leaves(item, role, is_value)
            elif name not in OURS:
                yield from leaves(item, Role.MENTION if name in _WHO else role, name in _VALUES)
    elif isinstance(tree, list):
        for item in tree:
            yield from leaves(item, role, is_value)
    elif is_value or isinstance(tree, str):
        yield role, tree


def _word_at(text: str) -> str:
    return found[0] if (found := _WORD.match(text)) else ""


def _folded(text: str) -> str:
    text = text if text.isascii() else unicodedata.normalize("NFKC", text)
    return " ".join(text.split()).casefold()
