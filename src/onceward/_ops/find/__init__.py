"""Finds work by its values, through an index of keyed hashes that workers keep."""
