"""Workflows side by side: resources, read sets, deadlocks, and the guarantees that follow."""
