"""One effect: its contract, its state, what may happen next, and what counts as proof."""
