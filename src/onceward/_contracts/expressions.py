"""The JMESPath expressions of a contract, and what they can see."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions

from .._core.errors import Invalid
from .._core.records.identity import shorten
from .._core.records.types import Json

Scope = Mapping[str, Json]

NAMES = ("args", "id", "reply", "result", "before", "after", "effect")
LONGEST = 2000

# Of these nodes, only the first child looks at the scope. The others look at what it gives.
_CHAINS = {
    *("subexpression", "index_expression", "projection", "value_projection"),
    *("filter_projection", "pipe", "flatten"),
}


class Unworkable(Invalid):
    """An expression failed on the values that it met."""


def checked(text: str) -> str:
    """Raises `ValueError` for what could never work, such as a misspelt name."""
    try:
        tree = _compiled(text).parsed
    except (JMESPathError, RecursionError) as error:
        raise ValueError(f"it is not JMESPath: {str(error).splitlines()[0].rstrip(':')}") from None
    known = Functions.FUNCTION_TABLE
    for node, on_scope in _nodes(tree, True):
        if node["type"] == "function_expression" and node["value"] not in known:
            raise ValueError(f"JMESPath has no function {node['value']}()")
        if node["type"] == "subexpression" and node["children"][0]["type"] == "not_expression":
            raise ValueError("JMESPath reads !a.b as (!a).b, which is always null. Write !(a.b)")
        if node["type"] == "field" and on_scope and node["value"] not in NAMES:
            raise ValueError(
                f"{node['value']!r} is none of {', '.join(NAMES)}. Write text as 'text', and any "
                "other constant in backticks, such as `true`"
            )
    return text


def names(text: str) -> set[str]:
    """Those of the scope that it looks at."""
    nodes = _nodes(_compiled(text).parsed, True)
    return {node["value"] for node, on_scope in nodes if on_scope and node["type"] == "field"}


def fields(text: str) -> set[str]:
    """The names that it looks up below those of the scope, at any depth."""
    nodes = _nodes(_compiled(text).parsed, True)
    return {node["value"] for node, on_scope in nodes if node["type"] == "field" and not on_scope}


def _nodes(node: Any, on_scope: bool) -> Iterator[tuple[dict[str, Any], bool]]:
    if isinstance(node, dict):
        yield node, on_scope
        for place, child in enumerate(node["children"]):
            inner = node["type"] == "expref" or (node["type"] in _CHAINS and place > 0)
            yield from _nodes(child, on_scope and not inner)


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> Any:
    return jmespath.compile(text)


def value(text: str, scope: Scope) -> Json:
    try:
        return _compiled(text).search(scope)
    except (JMESPathError, TypeError, ValueError) as error:
        raise Unworkable(f"The expression {text!r} failed: {shorten(str(error))}") from None


def holds(text: str | None, scope: Scope) -> bool:
    """Only `true` counts."""
    return text is not None and value(text, scope) is True


def arguments(texts: Mapping[str, str], scope: Scope) -> dict[str, Json]:
    """One that comes to null is left out."""
    found = ((name, value(text, scope)) for name, text in texts.items())
    return {name: given for name, given in found if given is not None}


def failed(reply: Json) -> bool:
    """A reply is a tool's result, or `{"error": ...}` for a JSON-RPC error."""
    return bool(reply.get("isError")) or "error" in reply


def text_of(reply: Json) -> str:
    if "error" in reply:
        return str(reply["error"].get("message", ""))
    blocks = reply.get("content") or ()
    return "\n".join(block["text"] for block in blocks if block.get("type") == "text")


def view(reply: Json) -> dict[str, Json]:
    """A reply as expressions see it."""
    text, data = text_of(reply), reply.get("structuredContent")
    if data is None:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            data = None
    return {**reply, "isError": failed(reply), "text": text, "json": data}
