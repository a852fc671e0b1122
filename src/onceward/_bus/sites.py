"""Pairs this site with others. Each step is a sealed record in the stream of a producer.

No secret is in the database as it is. A pair's token and certificate derive from the key that the
other site has here, and what the two hand each other is veiled under the same key.
"""

import hmac
import secrets
from collections.abc import Callable, Collection
from typing import NamedTuple

from .._core.errors import Conflict, Invalid
from .._core.messaging import pairing
from .._core.messaging import producer as producers
from .._core.messaging.pair import Address, Greeting, Invitation, Pair, Peer, destinations
from .._core.messaging.producer import Producer
from .._core.records.identity import checked_name, shorten
from .._core.records.types import Record
from .._core.safety.authorship import require_name
from .._runtime.session.commands import command
from .._runtime.stream import Draft, Stream
from .._runtime.worker import Worker
from . import certificates
from .certificates import Identity
from .intake import Forbidden
from .session import BusCommands, BusHost


class Terms(NamedTuple):
    """What an operator says of a new pair."""

    name: str  # of the other site
    address: Address  # of this one
    receives: Collection[str]
    forwards: Collection[str]
    by: str


class Standing(NamedTuple):
    name: str
    state: str
    pair: Pair
    receives: tuple[str, ...]  # as its rights are now


class Acceptance(NamedTuple):
    """What the invited site sends."""

    host: Greeting  # from the invitation
    guest: Greeting


class Sites(BusCommands):
    def __init__(self, host: BusHost) -> None:
        super().__init__(host)
        self._kept: Collection[Stream[Producer]] = ()  # so that only what is new is read
        # A vault gives an operator a key and no use of it, and a server the reverse.
        self._at_hand: dict[tuple[str, int], bytes] = {}

    @command
    async def all(self, worker: Worker) -> list[Standing]:
        """Without those whose records do not verify."""
        known = await self._producers()
        return [self._standing(one) for one in known if one.pair]

    @command
    async def invite(self, worker: Worker, terms: Terms, seconds: float) -> Invitation:
        pair = await self._new("invited", terms, self._now + seconds)
        await self._open(terms, pair)
        host = Greeting(await self._as_peer(terms.name, pair), await self._token(terms.name, pair))
        return Invitation(host, pair.receives, pair.forwards, pair.expires)

    @command
    async def accept(self, worker: Worker, terms: Terms, invitation: Invitation) -> Standing:
        """Records all that is needed to tell the inviting site, however late."""
        name, (peer, token) = terms.name, invitation.host
        certificates.name_in(peer.certificate)
        for known in (all := await self._producers()):
            if known.pair and known.pair.peer == peer and known.pair.stage != "refused":
                if known.name != name or known.pair_state(self._now) != "accepting":
                    raise pairing.used()
                pairing.require_unchanged(known.pair, str(terms.address), *_routes(terms))
                if await self._issue(name, known.pair) != known.pair:
                    self._at_hand.clear()  # the ledger has moved to a vault since
                return self._standing(known)
        pairing.require_same_site(await self._read(name), all, self._ledger.id, peer)
        pair = await self._new("accepting", terms, invitation.expires, invitation)
        pair = pair._replace(peer=peer, hidden=(await self._veiled(name, pair, token)).hex())
        return self._standing(await self._open(terms, pair))

    @command
    async def acceptance(self, worker: Worker, site: Standing) -> Acceptance:
        """The same each time, so that the inviting site can tell a repeat."""
        return Acceptance(await self._far(site), await self._greeting(site.name, site.pair))

    async def admit(self, name: str, token: bytes, guest: Greeting) -> Greeting:
        """Answers an acceptance, on the runtime's loop. Only the first guest gets a key."""
        certificates.name_in(guest.peer.certificate)
        pair = (await self._read(name)).pair
        if not (pair and hmac.compare_digest(token, await self._token(name, pair))):
            raise Forbidden(f"The invitation is unknown, or has been replaced. {pairing.ANEW}")
        done = pair._replace(stage="paired")
        hidden = (await self._veiled(name, done, guest.secret)).hex()
        all = await self._producers()

        def decide(known: Producer) -> list[Record]:
            now, state = known.pair, known.pair_state(self._now)
            if state == "expired":
                raise pairing.expired(pair.expires)
            if now and now.nonce == pair.nonce and state == "invited":
                pairing.require_same_site(known, all, self._ledger.id, guest.peer)
                return pairing.paired(known, pair, guest.peer, hidden)
            if not (now and now.stage == "paired"):
                raise Conflict(f"The invitation has been withdrawn. {pairing.ANEW}")
            if state != "paired" or now.peer != guest.peer:
                raise pairing.used()
            if not hmac.compare_digest(now.hidden, hidden):
                raise pairing.used()
            return []

        await self._change(name, decide)
        return await self._greeting(name, pair)

    @command
    async def conclude(self, worker: Worker, site: Standing, answer: bytes | str) -> Standing:
        """Records the inviting site's answer: a key, or why it refuses."""
        name, pair = site.name, site.pair
        done = pair._replace(stage="paired")
        hidden = (await self._veiled(name, done, answer)).hex() if isinstance(answer, bytes) else ""

        def decide(known: Producer) -> list[Record]:
            if known.pair != pair or known.pair_state(self._now) != "accepting" or not pair.peer:
                return []
            if isinstance(answer, str):
                return pairing.refused(known, pair, shorten(answer, 500))
            return pairing.paired(known, pair, pair.peer, hidden)

        return self._standing(await self._change(name, decide))

    @command
    async def end(self, worker: Worker, name: str, by: str) -> Standing:
        require_name(by)

        def decide(known: Producer) -> list[Record]:
            if known.pair is None:
                raise Invalid(f"There is no site named {name!r}.")
            return [producers.revoked(known, by)] * (known.revoked < known.newest)

        return self._standing(await self._change(name, decide))

    @command
    async def far(self, worker: Worker, site: Standing) -> Greeting:
        """The other site, with the key to seal for it."""
        return await self._far(site)

    @command
    async def identity(self, worker: Worker, name: str, version: int) -> Identity:
        return await self._identity(name, version)

    @property
    def _now(self) -> float:
        return self._bus.lease.now().latest

    def _standing(self, known: Producer) -> Standing:
        pair, state = known.pair, known.pair_state(self._now)
        if not (pair and state):
            raise Invalid(f"There is no site named {known.name!r}.")
        return Standing(known.name, state, pair, known.sends_to if pair.peer else pair.receives)

    async def _producers(self) -> list[Producer]:
        self._kept = [self._bus.store.named(name) for name in await self._bus.index.producers()]
        await self._bus.store.read(self._kept)
        return [stream.state for stream in self._kept if not stream.fault]

    async def _read(self, name: str) -> Producer:
        await self._bus.store.refresh([stream := self._bus.producer(checked_name("a site", name))])
        return stream.state

    async def _change(self, name: str, word: Callable[[Producer], list[Record]]) -> Producer:
        stream = self._bus.producer(checked_name("a site", name))

        def decide(draft: Draft) -> None:
            for record in word(draft.state(stream)):
                draft.add(stream, record)

        await self._bus.store.change([stream], decide, fenced=False)
        return stream.state

    async def _new(
        self, stage: str, terms: Terms, expires: float, invitation: Invitation | None = None
    ) -> Pair:
        require_name(terms.by)
        known = await self._read(terms.name)
        own = known.newest + 1, secrets.token_hex(16), str(terms.address)
        pair = Pair(stage, *own, *_routes(terms), expires)
        if invitation:
            pairing.require_acceptable(invitation, pair, self._now)
        pairing.require_free(known, self._now)
        pairing.require_routes(terms.name, pair, await self._producers(), self._now)
        return await self._issue(terms.name, pair)

    async def _open(self, terms: Terms, pair: Pair) -> Producer:
        def decide(known: Producer) -> list[Record]:
            pairing.require_free(known, self._now)
            if known.newest >= pair.version:
                raise Conflict(f"Somebody else has just given {terms.name} a key. Try again.")
            return pairing.opened(known, terms.name, pair, terms.by)

        def withdraw(known: Producer) -> list[Record]:
            is_ours = known.pair == pair and known.revoked < known.newest
            return [producers.revoked(known, terms.by)] * is_ours

        opened = await self._change(terms.name, decide)
        try:  # of two pairs that were made at once, at least one sees the other now
            pairing.require_routes(terms.name, pair, await self._producers(), self._now)
        except Conflict:
            await self._change(terms.name, withdraw)
            raise
        return opened

    async def _issue(self, name: str, pair: Pair) -> Pair:
        """With its key. For one that has had a key, that is the same again."""
        key = await self._ledger.producer_keys.issue(name, pair.version)
        self._at_hand[name, pair.version] = key
        return pair._replace(issued=(await self._veiled(name, pair, key, "issued")).hex())

    async def _greeting(self, name: str, pair: Pair) -> Greeting:
        key = await self._veiled(name, pair, bytes.fromhex(pair.issued), "issued")
        return Greeting(await self._as_peer(name, pair), key)

    async def _as_peer(self, name: str, pair: Pair) -> Peer:
        certificate = (await self._identity(name, pair.version)).certificate
        return Peer(self._ledger.id, pair.address, certificate, name, pair.version)

    async def _far(self, site: Standing) -> Greeting:
        name, _, pair, _ = site
        if pair.peer is None:
            raise Invalid(f"{name} has not accepted.")
        return Greeting(pair.peer, await self._veiled(name, pair, bytes.fromhex(pair.hidden)))

    async def _identity(self, name: str, version: int) -> Identity:
        return certificates.identity(await self._derived(name, version, "certificate"))

    async def _token(self, name: str, pair: Pair) -> bytes:
        return await self._derived(name, pair.version, f"token {pair.nonce}")

    async def _veiled(self, name: str, pair: Pair, secret: bytes, use: str = "") -> bytes:
        """It also unveils. Each pad covers one secret, and the record's seal vouches for that."""
        pad = await self._derived(name, pair.version, f"{use or pair.stage} {pair.nonce}")
        return bytes(a ^ b for a, b in zip(secret, pad, strict=True))

    async def _derived(self, name: str, version: int, purpose: str) -> bytes:
        """No seal is of such a text, since that of a seal starts with a version."""
        text = f"pair {purpose}".encode()
        if key := self._at_hand.get((name, version)):
            return hmac.digest(key, text, "sha256")
        return await self._ledger.producer_keys.mac(name, version, text)


def _routes(terms: Terms) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return destinations(terms.receives), destinations(terms.forwards)
