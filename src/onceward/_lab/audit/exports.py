"""A census as a spreadsheet, and as a chart."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ..._contracts.hints import NAMES
from ..._core.records.types import Json
from .figures import Server

# Where a cell could start with a formula, also for a spreadsheet that splits at semicolons.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")

_WIDTH, _LEFT, _BAR_LEFT, _BAR, _ROW, _COLUMN = 800, 20, 400, 320, 24, 92
_HEADINGS = ("read-only", "destructive", "idempotent", "open-world")
_INK, _FAINT, _FILL, _TRACK = "#1f2328", "#6e7781", "#2f6fb3", "#eaeef2"


def spreadsheet(servers: Sequence[Server], inert: Callable[[str], str]) -> bytes:
    """A row for each tool, and for each server that has none. `inert` spells out controls."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(("server", "outcome", "tool", *NAMES, "why"))
    writer.writerows([_FORMULA.sub("'", inert(cell)) for cell in row] for row in _rows(servers))
    return text.getvalue().encode("utf-8-sig")


def _rows(servers: Sequence[Server]) -> Iterator[tuple[str, ...]]:
    for server in servers:
        for tool, hints in server.tools:
            yield server.name, server.outcome, tool, *hints, ""
        if not server.tools:
            yield server.name, server.outcome, "", *("" for _ in NAMES), server.why


def shares(summary: Json) -> dict[str, float]:
    """Of all tools, by what a reader would call them."""
    destructive, tools = summary["destructive_hint"], summary["tools"] or 1
    return {
        "any hint": summary["any_hint"] / tools,
        "all four hints": summary["all_hints"] / tools,
        "no hints": summary["no_hints"] / tools,
        "destructiveHint present": destructive["present"] or 0.0,
        "destructiveHint applicable": destructive["applicable"] or 0.0,
        "destructiveHint applicable and true": destructive["true"] or 0.0,
    }


def chart(summary: Json) -> bytes:
    """It holds figures, and no text of a server's."""
    title = f"MCP hints. Tools: {summary['tools']:,}. Servers reached: {summary['reached']:,}."
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    svg.attrib |= {"font-family": "sans-serif", "font-size": "13"}
    SubElement(svg, "title").text = title
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    y = _ROW + 8

    def text(words: str, x: int = _LEFT, fill: str = _INK, weight: str = "normal") -> None:
        place = {"x": str(x), "y": str(y), "fill": fill, "font-weight": weight}
        SubElement(svg, "text", place).text = words

    def bar(share: float) -> None:
        place = {"x": str(_BAR_LEFT), "y": str(y - 13), "height": "16"}
        SubElement(svg, "rect", place, width=str(_BAR), fill=_TRACK)
        SubElement(svg, "rect", place, width=f"{share * _BAR:.1f}", fill=_FILL)
        text(f"{share:.1%}", _BAR_LEFT + _BAR + 10)

    text(title, weight="bold")
    text("Share of all tools", _BAR_LEFT + _BAR - 100, _FAINT)
    for label, share in shares(summary).items():
        y += _ROW
        text(label)
        bar(share)
    y += 2 * _ROW
    text(f"The commonest signatures. {summary['signatures']} of 81 occur.", weight="bold")
    y += _ROW
    for place, heading in enumerate(_HEADINGS):
        text(heading, _LEFT + place * _COLUMN, _FAINT)
    for top in summary["top_signatures"]:
        y += _ROW
        for place, state in enumerate(top["hints"].values()):
            text(state, _LEFT + place * _COLUMN, _FAINT if state == "omitted" else _INK)
        bar(top["share"])
    height = y + _ROW
    svg.attrib |= {"width": str(_WIDTH), "height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    indent(svg)
    return (tostring(svg, encoding="unicode") + "\n").encode()
