"""Workflows that another engine runs, such as Temporal or DBOS: each is one block of ours."""
