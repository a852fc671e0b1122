"""Messages, their producers, and their form on the wire."""
