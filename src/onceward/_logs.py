"""Keeps users' values out of the log, which is neither encrypted nor erased."""

import logging

log = logging.getLogger("onceward")


def detail(note: str, id: str) -> str:
    """Ends a line about an error that is on record, and whose text may quote anything."""
    return f": {note}" if log.isEnabledFor(logging.DEBUG) else f". `onceward show {id}` says why."
