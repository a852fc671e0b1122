"""One workflow: its state, its parts, and the order in which it releases its effects."""
