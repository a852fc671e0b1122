"""Carries workflows out: runs, commits, aborts and suspends them."""
