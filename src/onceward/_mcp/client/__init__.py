"""The gateway's connections to the servers behind it."""
