"""Tools for common providers, with their contracts filled in."""

__all__: list[str] = []
