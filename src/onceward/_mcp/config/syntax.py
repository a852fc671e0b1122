"""The kinds of file that clients keep their settings in: JSON with comments, TOML, and `.env`."""

import io
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from pygments.lexer import Lexer
from pygments.lexers.data import JsonLexer
from pygments.token import Comment, Punctuation, Whitespace

from ..._contracts.files import parse_json
from ..._core.errors import Invalid
from ..._core.records.types import Json
from ..._files import read_text
from ..._files.toml import read_toml

# Stands in for a backslash while a file is parsed. The library takes one in single quotes for an
# escape, which neither shells nor clients do. No variable can hold this character.
_BACKSLASH = "\0"


def read_settings(path: Path) -> Json:
    return read_toml(path) if path.suffix.lower() == ".toml" else _read_jsonc(path)


def _read_jsonc(path: Path) -> Json:
    """Comments and trailing commas become spaces, so that a mistake keeps its place.

    The rest is strict JSON. A parser of JSON5 would drop the backslash from a Windows path.
    """
    text = _lines(read_text(path))
    plain, comma = list(text), None
    lexer: Lexer = JsonLexer()
    for start, kind, token in lexer.get_tokens_unprocessed(text):
        if kind.parent is Comment:
            plain[start : start + len(token)] = (c if c == "\n" else " " for c in token)
        elif kind is Punctuation:
            for place, mark in enumerate(token, start):
                if comma is not None and mark in "]}":
                    plain[comma] = " "
                comma = place if mark == "," else None
        elif kind is not Whitespace:
            comma = None
    return parse_json("".join(plain).encode(), str(path))


def read_env(text: str, where: str) -> dict[str, str]:
    """No error quotes a line, since it may hold a secret."""
    env, text = {}, _lines(text)
    if _BACKSLASH in text:
        raise Invalid(f"{where} has a NUL character.")
    for binding in parse_stream(io.StringIO(text.replace("\\", _BACKSLASH))):
        if binding.key is None and not binding.error:
            continue
        if binding.key is None or (value := _undisputed(binding)) is None:
            source, line = binding.original
            line += source[: -len(source.lstrip())].count("\n")
            raise Invalid(
                f"{where}, line {line}: it must be NAME=VALUE. "
                "Put a value with $, # or \\ in single quotes."
            )
        env[binding.key.replace(_BACKSLASH, "\\")] = value.replace(_BACKSLASH, "\\")
    return env


def _undisputed(binding: Binding) -> str | None:
    """None for a value that clients read in different ways."""
    value, quote = binding.value, binding.original.string.partition("=")[2].lstrip()[:1]
    if value is None or quote == "'":
        return value
    if quote == '"':
        value = value.replace(f"{_BACKSLASH}n", "\n")
        return None if "$" in value or _BACKSLASH in value else value
    return None if "$" in value or "#" in value or value.startswith("`") else value


def _lines(text: str) -> str:
    return io.StringIO(text, newline=None).read()
