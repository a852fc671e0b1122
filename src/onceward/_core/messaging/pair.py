"""A pair of sites as one of them has it on record, and what they hand each other."""

import ipaddress
import json
import re
from typing import NamedTuple, Self

from .. import strict_json
from ..errors import Invalid
from ..records.identity import checked_name, shorten
from ..records.types import Json
from .message import checked_destination

PORT = 8472

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9](?:[a-z0-9._-]{0,252})))(?::([0-9]{1,5}))?")
_SECRET = re.compile(r"[0-9a-f]{64}")
_TEXT = re.compile(r"[ -~\n]{1,4000}")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def read(cls, text: str, listens: bool = False) -> Self:
        """One that it only `listens` on can stand for all of a host's."""
        found = _ADDRESS.fullmatch(text.strip().lower())
        if not found or not 0 < (port := int(found[3] or PORT)) < 65536:
            raise Invalid(
                f"An address must look like HOST, HOST:PORT or [IPV6]:PORT, not "
                f"{shorten(text, 80)!r}."
            )
        try:
            is_any = ipaddress.ip_address(host := found[1] or found[2]).is_unspecified
        except ValueError:
            if found[1] or host.replace(".", "").isdigit():
                raise Invalid(f"{host} is no IP address.") from None
            is_any = False
        if is_any and not listens:
            raise Invalid(f"No other site can reach {host}. Give this site's own name or address.")
        return cls(host, port)


class Peer(NamedTuple):
    """How to reach a site, and how to seal for it. The key itself is kept apart."""

    ledger: str
    address: str
    certificate: str  # in PEM, and the only one that is trusted for it
    producer: str  # what it calls the site that has this on record
    key_version: int

    @classmethod
    def read(cls, found: Json) -> Self:
        """Of what another site has sent."""
        ledger, address, certificate, producer = (_text(found, name) for name in cls._fields[:4])
        if type(version := found.get("key_version")) is not int or not 0 < version < 10**9:
            raise Invalid('It has no valid "key_version".')
        producer = checked_name("a site", producer)
        return cls(ledger, str(Address.read(address)), certificate, producer, version)


class Greeting(NamedTuple):
    """A site as another is to know it, with the key to seal for it, or an invitation's token."""

    peer: Peer
    secret: bytes

    def __repr__(self) -> str:
        return f"<Greeting from {self.peer.address}>"

    def written(self) -> dict[str, Json]:
        return {**self.peer._asdict(), "secret": self.secret.hex()}

    @classmethod
    def read(cls, found: Json) -> Self:
        return cls(Peer.read(found), secret_in(found, "secret"))


class Invitation(NamedTuple):
    """Its destinations are as the inviting site sees them."""

    host: Greeting
    receives: tuple[str, ...]
    forwards: tuple[str, ...]
    expires: float

    def written(self) -> dict[str, Json]:
        terms = {"receives": self.receives, "forwards": self.forwards, "expires": self.expires}
        return {"invitation": 1, **self.host.written(), **terms}

    @classmethod
    def read(cls, content: bytes) -> Self:
        """Its errors quote nothing of the token."""
        try:
            found = strict_json.loads(content)
        except json.JSONDecodeError as error:
            raise Invalid(
                f"It is not JSON at line {error.lineno}, column {error.colno}. Mail and chat break "
                "long lines and change spaces and quotes, so hand it over as a file."
            ) from None
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict) or found.get("invitation") != 1:
            raise Invalid("It is not what `onceward sites invite` writes.")
        lists = [found.get(name) for name in ("receives", "forwards")]
        if type(expires := found.get("expires")) is not float or not 0 < expires < 1e11:
            raise Invalid('It has no valid "expires".')
        if not all(type(names) is list for names in lists):
            raise Invalid("It does not list its destinations.")
        receives, forwards = map(destinations, lists)
        return cls(Greeting.read(found), receives, forwards, expires)


class Pair(NamedTuple):
    stage: str  # invited or accepting, and then paired or refused
    version: int  # of the key that the other site seals with here
    nonce: str  # sets its secrets apart from those of any pair that a restore has lost
    address: str  # at which the other site reaches this one
    receives: tuple[str, ...]
    forwards: tuple[str, ...]
    expires: float  # as an invitation
    issued: str = ""  # that key, veiled: a server may have no right to take it out of a vault
    peer: Peer | None = None
    hidden: str = ""  # the peer's secret, veiled
    why: str = ""  # it was refused

    @property
    def stored(self) -> dict[str, Json]:
        lists = {"receives": [*self.receives], "forwards": [*self.forwards]}
        return self._asdict() | lists | {"peer": self.peer and self.peer._asdict()}

    @classmethod
    def read(cls, body: dict[str, Json]) -> Self:
        read: dict[str, Json] = {name: tuple(body[name]) for name in ("receives", "forwards")}
        read["peer"] = body["peer"] and Peer(**body["peer"])
        return cls(**body | read)


def destinations(names: Json) -> tuple[str, ...]:
    return tuple(sorted({*map(checked_destination, names)}))


def secret_in(found: Json, name: str) -> bytes:
    if not _SECRET.fullmatch(text := _text(found, name)):
        raise Invalid(f'It has no valid "{name}".')
    return bytes.fromhex(text)


def _text(found: Json, name: str) -> str:
    text = found.get(name) if isinstance(found, dict) else None
    if not (isinstance(text, str) and _TEXT.fullmatch(text)):
        raise Invalid(f'It has no valid "{name}".')
    return text
