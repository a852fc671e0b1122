"""Remote apps: for each process of an agent, a worker at the site that runs its code by order.

docs/session-protocol.md has the messages.
"""
