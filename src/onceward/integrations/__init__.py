"""Adapters for agent frameworks and workflow engines. Each module needs its own extra."""

__all__: list[str] = []
