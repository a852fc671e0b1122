"""Reads what a user has declared: signatures, options and keys."""
