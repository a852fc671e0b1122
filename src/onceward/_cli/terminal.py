"""All output passes through here, so that what users wrote stays text."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from .._core.text import inert as inert

if TYPE_CHECKING:
    from rich.console import Console

Span = str | tuple[str, str]  # text, or text and its style

WIDEST = 100

_WORD = re.compile(r"(?:`onceward (?:'[^']*'|\"'\"|[^`'])+`|\S)+")
_STATE_STYLES = {
    **dict.fromkeys(("committed", "confirmed"), "green"),
    **dict.fromkeys(("held", "unknown", "disputed", "parked", "verifying"), "yellow"),
    "residue": "red",
}


@functools.cache
def _console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, soft_wrap=True)


def _parts(span: Span) -> tuple[str, str]:
    text, style = (span, "") if isinstance(span, str) else span
    return inert(text), style


def say(*spans: Span) -> None:
    """One line, never wrapped or cut."""
    from rich.text import Text

    _console().print(Text.assemble(*map(_parts, spans)))


def note(text: str) -> None:
    """One line that is no part of the report."""
    from rich.text import Text

    _console(stderr=True).print(Text(inert(text)))


def prose(text: str, label: str = "") -> None:
    """Wraps between words, but never inside a command. Later lines line up after `label`."""
    room = min(_console().width, WIDEST) - len(label)
    lines: list[str] = []
    for word in _WORD.findall(inert(text)):
        if lines and len(lines[-1]) + 1 + len(word) <= room:
            lines[-1] += " " + word
        else:
            lines.append(word)
    for line in lines:
        say((label, "dim"), line)
        label = " " * len(label)


def table(heading: Sequence[str], rows: Sequence[Sequence[Span]]) -> None:
    """Pads every column but the last. A line that is too long stays whole."""
    from rich.cells import cell_len

    lines = [[(name, "bold") for name in heading], *([*map(_parts, row)] for row in rows)]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*lines, strict=True)]
    for *cells, last in lines:
        padded = zip(cells, widths, strict=False)
        say(*((t + " " * (width + 2 - cell_len(t)), style) for (t, style), width in padded), last)


def state(name: str) -> Span:
    return name, _STATE_STYLES.get(name, "")


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def to_json(document: Any, indent: int | None = None) -> str:
    """Plain ASCII, so that it too is safe in a terminal."""
    return json.dumps(document, indent=indent, default=datetime.isoformat)


def emit(document: Any) -> None:
    sys.stdout.write(to_json(document, indent=2) + "\n")
    sys.stdout.flush()


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that replaces a passing line on stderr, if that is a terminal."""
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    console, spinner = _console(stderr=True), Spinner("dots")
    if not console.is_terminal:
        yield lambda text: None
        return
    with Live(spinner, console=console, transient=True, redirect_stdout=sys.stdout.isatty()):
        yield lambda text: spinner.update(text=Text(inert(text)))
