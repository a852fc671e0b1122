"""Compares what a provider has on record with what the ledger has."""
