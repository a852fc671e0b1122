"""The file that names the sources of webhooks, and the secrets that it points to."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._core.errors import Invalid, Misconfigured
from ..._core.messaging.message import checked_destination
from ..._core.records.identity import shorten
from ..._files.toml import read_toml
from .schemes import SCHEMES

MOST_SOURCES = 1000
TOLERANCE = 300
LONGEST_TOLERANCE = 86400

_SOURCE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]{0,127}")
_EVENT = re.compile(r"[a-z0-9_]{1,64}")


@dataclass(frozen=True, slots=True)
class Source:
    scheme: str
    destination: str
    keys: tuple[bytes, ...] = field(repr=False)
    tolerance: float = TOLERANCE
    events: tuple[str, ...] = ()


def key_from(variable: str, scheme: str) -> bytes:
    """No error quotes the name either, unless it surely is one and no secret given in its place."""
    if not _VARIABLE.fullmatch(variable):
        raise Misconfigured(
            "Give the name of an environment variable, in capitals, digits and _, and never the "
            "secret itself."
        )
    if (secret := os.environ.get(variable)) is None:
        named = variable if "_" in variable else f"that starts with {variable[:2]}"
        raise Misconfigured(f"The environment variable {named} is not set.")
    try:
        secret = secret.removeprefix("\ufeff")
        key = SCHEMES[scheme].key_of(secret) if secret.strip() else b""
    except UnicodeError:
        raise Misconfigured(f"The secret in {variable} is not UTF-8.") from None
    except ValueError as error:
        raise Misconfigured(f"The secret in {variable} {error}.") from None
    if not key:
        raise Misconfigured(f"The secret in {variable} is empty, so anybody could sign with it.")
    return key


def load(path: Path) -> dict[str, Source]:
    """Raises `Misconfigured` with the place and the cause of the first mistake."""
    try:
        found = read_toml(path)
    except Invalid as error:
        raise Misconfigured(str(error)) from None
    tables = found.pop("sources", None)
    if found or not isinstance(tables, dict) or not tables:
        strange = f"{shorten(min(found), 60)!r} means nothing here. " if found else ""
        raise Misconfigured(f"{path}: {strange}Give each source a table [sources.NAME].")
    if len(tables) > MOST_SOURCES:
        raise Misconfigured(f"{path} has more sources than the limit of {MOST_SOURCES:,}.")
    sources: dict[str, Source] = {}
    for name, table in tables.items():
        try:
            source = _source(name, table)
            for other in sources:
                if set(sources[other].keys) & set(source.keys):
                    raise Invalid(
                        f"It shares a secret with {other}, so a delivery for one could be "
                        "replayed to the other. Give each its own."
                    )
        except (Invalid, Misconfigured) as error:
            raise Misconfigured(f"{path}, [sources.{shorten(name, 70)}]: {error}") from None
        sources[name] = source
    return sources


def _source(name: str, table: Any) -> Source:
    if not _SOURCE.fullmatch(name) or not isinstance(table, dict):
        raise Invalid("A source is a table, named with 1 to 64 letters, digits, _ or -.")
    scheme = table.get("scheme")
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise Invalid(f"scheme must be one of {', '.join(SCHEMES)}.")
    known = ("scheme", "destination", "secret_env", "events" if scheme == "github" else "tolerance")
    if strange := table.keys() - known:
        raise Invalid(
            f"A {scheme} source has no setting {shorten(min(strange), 60)!r}, only "
            f"{', '.join(known)}."
        )
    if "destination" not in table:
        raise Invalid("destination must name the inbox that gets its messages.")
    destination = checked_destination(table["destination"])
    tolerance = table.get("tolerance", TOLERANCE)
    if type(tolerance) not in (int, float) or not 1 <= tolerance <= LONGEST_TOLERANCE:
        raise Invalid(f"tolerance must be a number of seconds from 1 to {LONGEST_TOLERANCE:,}.")
    events: tuple[str, ...] = ()
    if scheme == "github":
        events = _texts(table, "events", "the events that the webhook is subscribed to")
        if not all(map(_EVENT.fullmatch, events)) or "ping" in events:
            raise Invalid("events takes names such as pull_request, and neither * nor ping.")
    variables = _texts(table, "secret_env", "the environment variables that hold its secrets")
    keys = tuple(key_from(variable, scheme) for variable in variables)
    return Source(scheme, destination, keys, tolerance, events)


def _texts(table: dict[str, Any], setting: str, what: str) -> tuple[str, ...]:
    given = table.get(setting)
    given = [given] if isinstance(given, str) else given
    if not (given and isinstance(given, list) and all(isinstance(item, str) for item in given)):
        raise Invalid(f"{setting} must list {what}.")
    return tuple(dict.fromkeys(given))
