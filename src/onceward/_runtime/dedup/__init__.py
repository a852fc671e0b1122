"""Orders a gateway's writes, and applies the rule for repeats to them."""
