"""A cycle's messages: who sends and handles them, their own faults, and their verdict."""
