"""Tests contracts against a sandbox, with real effects."""
