"""Turns arguments, results and exceptions into stored JSON, and back."""
