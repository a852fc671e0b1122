"""The tables of the search index, and the key of its hashes. Nothing is decided on them."""

import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import psycopg
from pydantic_core import to_json

from .._core.errors import Misconfigured
from .._core.records.envelope import Keyring
from .connection import Line
from .keys.transit import Mac
from .sql import SQL

MOST_COUNTED = 10_000
OF_FILE = "file"  # names the key that derives from the key file. A vault's is named by its version.

# The secret that a vault gives for a version, or the newest if it no longer allows that one.
VaultSecret = Callable[[int], Awaitable[Mac]]


class HashKey(NamedTuple):
    name: str
    secret: bytes

    def hashes(self, terms: Iterable[str]) -> str:
        """As an array for PostgreSQL. It is sorted, so that it does not tell which is which."""
        keyed, numbers = hashlib.blake2b(key=self.secret, digest_size=8), []
        for term in terms:
            mac = keyed.copy()
            mac.update(term.encode(errors="surrogatepass"))
            numbers.append(int.from_bytes(mac.digest(), signed=True))
        return "{" + ",".join(map(str, sorted(numbers))) + "}"


class IndexEntry(NamedTuple):
    stream: str
    head: int
    begun: float
    secrets: int
    app: str
    gap: str | None  # unverified, or partial
    hashes: str


class Backlog(NamedTuple):
    """The next streams to take in, with their lengths, as of one revision of the index."""

    revision: int
    key: HashKey
    heads: dict[str, int]
    more: bool
    rebuilding: bool
    rebuilt_to: str | None  # once these are done


class Look(NamedTuple):
    """Names of streams, newest first. Each list but `hits` stops at `MOST_COUNTED`."""

    hits: list[str]
    backlog: list[str]
    unverified: list[str]
    partial: list[str]


class SearchIndex:
    def __init__(
        self, line: Line, ledger_id: str, keyring: Keyring | None, vault: VaultSecret | None
    ) -> None:
        self.line = line
        self._vault = vault
        self._of_file = keyring and HashKey(OF_FILE, keyring.search_key(ledger_id))
        self._key: HashKey | None = None

    async def _key_for(self, name: str | None) -> HashKey:
        """The key of that name if it can be had, so that a rotation costs no rebuild."""
        if self._key and self._key.name == name:
            return self._key
        version = int(name) if name and name.isdecimal() else 0
        if self._of_file and not version:
            self._key = self._of_file
        elif self._vault:
            mac = await self._vault(version)
            self._key = HashKey(str(mac.version), mac.mac)
        else:
            raise Misconfigured("The search index is keyed by a vault. Set ONCEWARD_VAULT_KEY.")
        return self._key

    async def backlog(self, most: int) -> Backlog:
        while True:
            ((revision, name, place, rows),) = await self.line.once(
                SQL["search_backlog"], {"most": most}
            )
            if (key := await self._key_for(name)).name == name:
                break
            await self.line.once(SQL["search_rekey"], {"key": key.name, "old": name})
        heads, rebuilding = {stream: head for stream, head, _ in rows}, place is not None
        if len(rows) < most:
            place = None
        elif rows[-1][2]:
            place = rows[-1][0]
        return Backlog(revision, key, heads, len(rows) == most, rebuilding, place)

    async def secrets(self, streams: Sequence[str]) -> dict[str, int]:
        """How many secrets were known when each one's entry was made."""
        return dict(await self.line.once(SQL["search_secrets"], {"streams": list(streams)}))

    async def write(self, backlog: Backlog, entries: Sequence[IndexEntry]) -> bool:
        """False if another has changed the index since `backlog` was taken."""
        values: Mapping[str, object] = {
            "revision": backlog.revision,
            "place": backlog.rebuilt_to,
            "entries": to_json(entries).decode(),
            "heads": to_json(backlog.heads).decode(),
        }
        try:
            return bool((await self.line.once(SQL["search_write"], values))[0][0])
        except psycopg.errors.SerializationFailure:  # where that is the database's default level
            return False

    async def look(self, terms: Collection[str], app: str | None, most: int) -> Look:
        while True:
            key = self._key or (await self.backlog(1)).key
            values = {"terms": key.hashes(terms), "app": app, "most": most, "counted": MOST_COUNTED}
            ((name, *lists),) = await self.line.once(SQL["search_look"], values)
            if name == key.name:
                return Look(*lists)
            self._key = None

    async def begin_rebuild(self) -> None:
        await self.line.once(SQL["search_rebuild"])
