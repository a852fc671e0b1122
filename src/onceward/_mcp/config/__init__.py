"""Reads which servers to front, from a command or from a client's settings."""
