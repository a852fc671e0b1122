"""A comparison in words, for the command line and the console alike."""

HEADINGS = {
    "happened": ("Happened", "It has a row, so it is confirmed."),
    "result": ("Result supplied", "It had been confirmed with no result that could be used."),
    "not_happened": ("Did not happen", "It has no row, so it is sent again if still wanted."),
    "duplicate": ("Duplicate", "It has more than one row, so it is held as disputed."),
    "lost": ("Lost", "It was confirmed and has no row, so it is held as disputed."),
    "unexpected": ("Unexpected", "It has a row and should have none, so it is held as disputed."),
    "unclear": ("Unclear", "It is left as it is."),
    "unproved": (
        "Still unknown",
        "It has no row, which proves nothing unless the export is complete for a period within "
        "which it was sent and has settled.",
    ),
    "agrees": ("Agrees", "It has its row, and nothing changes."),
}
UNEXPLAINED = ("Unexplained rows", "No effect accounts for them.")
