"""Looks into JSON of somebody else's, in which any part may be missing or of another type."""

from .._core.records.types import Json


def object_at(value: Json, *path: str) -> dict[str, Json]:
    """The object that these names lead to, or else an empty one."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
