"""Carries effects out: joins, sends, looks up and records."""
