"""Real processes, a real PostgreSQL and a provider with its own records, put through faults."""
