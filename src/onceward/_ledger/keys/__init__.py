"""Where the secrets that seal envelopes are kept."""

from onceward._ledger.keys.file import create, ensure, load, rotate

__all__ = ["create", "ensure", "load", "rotate"]
