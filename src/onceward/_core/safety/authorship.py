"""What a person's decision must come with: a name, and notes of a bounded length."""

from ..errors import Invalid
from ..records.identity import shorten

LONGEST_NOTE = 2000


def require_name(by: str) -> None:
    if not isinstance(by, str) or not by.strip() or shorten(by) != by:
        raise Invalid("A decision needs the name of who made it, in at most 200 characters.")


def require_text(what: str, text: str) -> None:
    if not isinstance(text, str) or shorten(text, LONGEST_NOTE) != text:
        raise Invalid(f"{what} must be text of at most {LONGEST_NOTE:,} characters, with no NUL.")
