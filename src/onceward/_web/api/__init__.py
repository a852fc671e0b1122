"""The HTTP API. It needs the extra `server`, and has no rules of its own."""
