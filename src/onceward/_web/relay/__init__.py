"""Forwards a ledger's messages to another site."""
