"""What users wrote, made fit to show."""


def inert(text: str) -> str:
    """Spells out whatever a screen would obey or hide: escapes, line breaks, bidi marks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
