"""The gate's parts: from a call of a tool to an effect, and back to words for a model."""
