"""Whether the call of a model or a client repeats an earlier one."""
