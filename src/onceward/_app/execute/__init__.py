"""Runs the user's code on event loops, in threads and in child processes."""
