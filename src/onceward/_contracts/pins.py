"""Ties a contract to the schemas that it was written for."""

from .._core.records.identity import canonical, digest
from .._core.records.types import Json

_PROSE = {"description", "title", "examples", "$comment", "$schema"}
_DATA = {"const", "enum", "default", "dependentRequired"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def pin(definition: Json) -> str:
    """Of a tool as `tools/list` gives it. Rewording a description does not change it."""
    schemas = [_bare(definition.get(name)) for name in ("inputSchema", "outputSchema")]
    return "sha256:" + digest(canonical(schemas))


def _bare(schema: Json) -> Json:
    if isinstance(schema, list):
        return [_bare(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {word: _under(word, held) for word, held in schema.items() if word not in _PROSE}


def _under(word: str, held: Json) -> Json:
    if word in _BY_NAME and isinstance(held, dict):
        return {name: _bare(schema) for name, schema in held.items()}
    return held if word in _DATA else _bare(held)
