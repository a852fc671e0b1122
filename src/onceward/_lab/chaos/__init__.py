"""Real processes, a real PostgreSQL and a provider with its own records, put through faults.

docs/chaos.md gives the method. `script` draws a cycle's orders and faults, `deals` its deals, and
the packages `mishaps`, `bus`, `waits` and `models` their parts. `blows` deals the faults of
processes. `judge` and the modules that it calls give the verdict, and `report` describes the JSON.
"""
