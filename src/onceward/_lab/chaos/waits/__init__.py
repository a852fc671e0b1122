"""Workflows that wait: for a time, for signals, for their schedule, or for a tool's limits.

This part has two workers and two faults of its own, on an empty ledger. Its workflows tell the
provider of each turn that they take, and its senders note each acknowledgement in a file. The
verdict rests on those. The provider deduplicates, so no workflow has a cause to stay held.
"""
