"""Where the secrets that seal envelopes are kept."""

from onceward._ledger.keys.file import create, ensure, extended, load, require_same, rotate

__all__ = ["create", "ensure", "extended", "load", "require_same", "rotate"]
