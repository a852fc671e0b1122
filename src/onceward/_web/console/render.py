"""Turns values into pages. Whatever a template prints is escaped, and hides no character."""

import json
import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse

from ..._core.text import inert

ROOT = "/console"
LONGEST_VALUE = 20_000

_TONES = {
    **dict.fromkeys(("committed", "confirmed", "verified", "won", "done", "delivered"), "good"),
    **dict.fromkeys(("held", "unknown", "disputed", "paused", "quarantined"), "warn"),
    **dict.fromkeys(("residue", "bad_seal"), "bad"),
    **dict.fromkeys(("open", "waiting", "committing", "aborting", "approval", "sending"), "info"),
}
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def url(path: str, **query: object) -> str:
    """A page's address. Empty parameters are left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return ROOT + path + ("?" + urlencode(given, True, ":", quote_via=quote) if given else "")


def span(seconds: float) -> str:
    """A length of time, in its largest unit."""
    for size, unit in _UNITS:
        if seconds >= size * (2 if unit == "d" else 1):
            return f"{int(seconds // size)} {unit}"
    return f"{max(0, int(seconds))} s"


def utc(moment: datetime | float) -> datetime:
    if isinstance(moment, datetime):
        return moment.astimezone(UTC)
    return datetime.fromtimestamp(moment, UTC)


def _stamp(moment: datetime | float) -> str:
    return f"{utc(moment):%Y-%m-%d %H:%M:%S}Z"


def _when(moment: datetime | float) -> Markup:
    return _time(utc(moment), _stamp(moment))


def _age(moment: datetime | float) -> Markup:
    return _time(utc(moment), span((datetime.now(UTC) - utc(moment)).total_seconds()))


def _time(moment: datetime, text: str) -> Markup:
    stamp = f"{moment:%Y-%m-%dT%H:%M:%S}Z"
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(stamp, text)


def _json(value: Any, most: int | None = LONGEST_VALUE, indent: int | None = 2) -> str:
    """Still JSON, unless it is cut: hidden characters get JSON's own escapes."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    if most is not None and len(text) > most:
        text = f"{text[:most]}… ({len(text) - most:,} more characters)"
    return re.sub(
        r"[^\n -~]", lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], text
    )


def _badge(state: str, tone: str | None = None) -> Markup:
    tone = tone or _TONES.get(state, "")
    return Markup('<span class="badge {}">{}</span>').format(tone, inert(state).replace("_", " "))


def _count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}" if noun else f"{number:,}"


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return "\n".join(map(inert, value.replace("\r\n", "\n").split("\n")))
    return "" if value is None else value


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(url=url)
templates.filters.update(stamp=_stamp, when=_when, age=_age, span=span)
templates.filters.update(json=_json, badge=_badge, count=_count)


def html(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    text = templates.get_template(template).render(values)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)
