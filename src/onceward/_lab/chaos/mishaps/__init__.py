"""Ordinary mishaps as faults: deploys, bugs, failing steps and careless operators."""
