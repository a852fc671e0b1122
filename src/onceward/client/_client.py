"""What a remote producer can ask of a site."""

import asyncio
import json
import os
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

from .._core.effect.contract import seconds
from .._core.errors import Invalid, Unavailable
from .._core.messaging import wire
from .._core.messaging.message import LONGEST_RELAYED_KEY, Fenced, checked_destination, checked_key
from .._core.messaging.reply import LOOKS, given, timed_out
from .._core.records.envelope import Envelope
from .._core.records.identity import checked_name, shorten
from .._core.records.types import Json
from .._tasks import elapsed
from ._credential import source_of
from ._effect import Effects
from ._link import Link, Sealed, microseconds, seal
from ._replies import Replies
from ._values import encoded

MOST_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
class Receipt:
    """Proof that the site has recorded a message. `envelope` is sealed upon `message_seal`."""

    id: str
    envelope: str = field(repr=False)
    message_seal: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Claim:
    """A message that is this producer's to handle for as long as `lease` lives."""

    id: str
    producer: str
    destination: str
    key: str
    payload: Any
    failures: int
    lease: int
    asks: bool = False
    """Whether its sender waits for a reply."""


@dataclass(slots=True)
class _Session:
    epoch: int
    last: Envelope | None = None
    in_doubt: Sealed | None = None
    fenced: str | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Client:
    """`credential` is the file that `onceward producers add` wrote.

    A request with no sealed answer is repeated for `patience` seconds, and then raises
    `Unavailable`. Plain HTTP goes only to loopback, unless `plaintext` allows it.

    It honours `Retry-After` and follows no redirect. One try takes at most 30 seconds. Durations
    are seconds or a `timedelta`.
    """

    def __init__(
        self,
        url: str,
        credential: str | os.PathLike[str] | wire.Credential,
        *,
        tls: ssl.SSLContext | None = None,
        plaintext: bool = False,
        patience: float | timedelta = 30,
    ) -> None:
        self._credential = source_of(credential)
        self._link = Link(url, tls, plaintext, seconds("patience", patience))
        self._effects = Effects(self._request)
        self._replies = Replies(self._request)
        self._sessions: dict[str, _Session] = {}
        # A repeat has the same bytes, so that a held message is held once.
        self._in_doubt: dict[tuple[str, str], Sealed] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Waits for attempts that are in flight, so that their outcomes are recorded."""
        await self._effects.drain()
        await self._replies.close()
        await self._link.close()

    async def send(
        self, destination: str, payload: Any, *, key: str | int, ordered: bool = False
    ) -> Receipt:
        """Returns once the site has recorded the message. The same key twice is one message."""
        destination = checked_destination(destination)
        text, content = checked_key(key, LONGEST_RELAYED_KEY), encoded(payload)
        if ordered:
            if destination not in self._sessions:
                self.begin_session(destination)
            return await self._send_next(self._sessions[destination], destination, text, content)
        return await self._post(wire.MESSAGE, destination, text, content)

    async def ask(
        self,
        destination: str,
        payload: Any,
        *,
        key: str | int,
        timeout: float | timedelta | None = None,
    ) -> Any:
        """Sends a message, once for each key, and gives its handler's reply.

        After `timeout` it raises TimeoutError. The outcome is unknown then: make the same ask
        again to go on waiting.
        """
        limit = None if timeout is None else seconds("timeout", timeout)
        text, id = checked_key(key, LONGEST_RELAYED_KEY), None
        what = f"The ask {shorten(text, 80)!r} to {checked_destination(destination)}"
        began, state = elapsed(), "not known to have arrived"
        try:
            async with asyncio.timeout(limit):
                id = (await self._put(destination, payload, text)).id
                while True:
                    await asyncio.sleep(LOOKS.lasting(elapsed() - began))
                    word = await self._replies.look(destination, text)
                    if word.has_ended:
                        return given(what, id, word.said)
                    if (state := word.state) == "absent":
                        raise Unavailable(f"{what} had a receipt, and the site has lost it since.")
        except TimeoutError:
            raise timed_out(what, id, state) from None

    async def _put(self, destination: str, payload: Any, key: str) -> Receipt:
        """Has an ask recorded, without waiting for its reply."""
        key = checked_key(key, LONGEST_RELAYED_KEY)
        return await self._post(wire.ASK, destination, key, encoded(payload))

    async def _post(self, kind: str, destination: str, text: str, content: bytes) -> Receipt:
        sealed = self._in_doubt.pop((destination, text), None)
        is_same = sealed and sealed.envelope.route_status == kind
        if not (sealed and is_same and self._is_same(sealed, text, content)):
            sealed = seal(self._credential.current(), kind, destination, text, content)
        try:
            return await self._deliver(sealed)
        except BaseException:
            self._in_doubt[destination, text] = sealed
            if len(self._in_doubt) > MOST_REMEMBERED:
                del self._in_doubt[next(iter(self._in_doubt))]
            raise

    def begin_session(self, destination: str, epoch: int | None = None) -> None:
        """Takes over the ordered messages to a destination: the next one fences lower epochs.

        By default the epoch is the time in microseconds. It grows by one after a send that fails.
        """
        if epoch is None:
            known = self._sessions.get(destination)
            epoch = max(microseconds(), known.epoch + 1 if known else 0)
        if type(epoch) is not int or not 0 <= epoch <= wire.LARGEST_NUMBER:
            raise Invalid(f"An epoch must be a whole number from 0 to {wire.LARGEST_NUMBER}.")
        self._sessions[checked_destination(destination)] = _Session(epoch)

    async def status(self, destination: str, *, key: str | int) -> str:
        """Of a message of its own: absent, waiting, held, done, delivered or discarded."""
        reply, _ = await self._request("status", {"key": key}, destination)
        return str(reply["state"])

    async def claim(
        self, destination: str, *, most: int = 1, lease: float | timedelta = 30
    ) -> list[Claim]:
        """The messages that are due now, perhaps none. They share one lease."""
        asked = {"most": most, "seconds": seconds("lease", lease)}
        reply, _ = await self._request("claim", asked, destination)
        return [
            Claim(
                id=message["id"],
                producer=message["producer"],
                destination=destination,
                key=message["key"],
                payload=json.loads(message["payload"]),
                failures=message["failures"],
                lease=reply["lease"],
                asks=message.get("asks", False),
            )
            for message in reply["messages"]
        ]

    async def renew(self, claim: Claim, *, lease: float | timedelta = 30) -> bool:
        """Makes its lease last that long from now. False if it has run out."""
        asked = {"lease": claim.lease, "seconds": seconds("lease", lease)}
        reply, _ = await self._request("renew", asked, claim.destination)
        return bool(reply["renewed"])

    async def complete(self, claim: Claim, reply: Any = None) -> bool:
        """False if the claim was lost first, so that the message may be handed out again.

        `reply` goes to the sender of an ask. Nothing of it is kept for another message.
        """
        asked = {"id": claim.id, "lease": claim.lease}
        if claim.asks:
            asked["reply"] = encoded(reply, "The reply").decode()
        answer, _ = await self._request("complete", asked, claim.destination)
        return bool(answer["recorded"])

    async def fail(self, claim: Claim, note: str, *, tries: int = 10) -> bool:
        """It backs off, and is held once it has failed `tries` times. False as for `complete`."""
        asked = {
            "id": claim.id,
            "lease": claim.lease,
            "note": shorten(str(note), 500),
            "tries": tries,
        }
        reply, _ = await self._request("fail", asked, claim.destination)
        return bool(reply["recorded"])

    async def effect(
        self,
        tool: str,
        call: Callable[[str], Awaitable[Any]],
        *,
        key: str | int,
        args: Mapping[str, Any] | None = None,
        timeout: float | timedelta = 30,
        dedupes_for: float | timedelta | None = None,
        settles_in: float | timedelta | None = None,
        idempotent: bool = False,
        wait: float | timedelta = 60,
    ) -> Any:
        """Has `call` take effect once for this tool and key, and gives its result as JSON.

        `call` gets the id to show the provider, and ends as a tool does. `args` is not passed to
        it: it is recorded, and the same key with other `args` is a `Conflict`.

        Cancelling this lets a call that has begun run on, and keeps one from beginning. An outcome
        that cannot be reported, even at `close`, leaves the effect unknown.
        """
        if not callable(call):
            raise Invalid("An effect's call must be an async function that takes the effect's id.")
        if not isinstance(args, Mapping | None):
            raise Invalid("An effect's args must be a mapping of names to values.")
        spans = {"dedupes_for": dedupes_for, "settles_in": settles_in}
        intent: Json = {
            "tool": checked_name("a tool", tool),
            "key": checked_key(key),
            "timeout": seconds("timeout", timeout),
            "args": dict(args or {}),
            "idempotent": idempotent,
        }
        intent |= {name: seconds(name, span) for name, span in spans.items() if span is not None}
        return await self._effects.run(intent, call, seconds("wait", wait))

    async def _request(
        self, operation: str, payload: Json, destination: str | None = None
    ) -> tuple[Json, float]:
        """Each try is sealed anew, since a request passes once."""
        inbox = "" if destination is None else checked_destination(destination)
        content = encoded(payload)

        async def attempt() -> tuple[Json, float]:
            sealed, left = (
                seal(self._credential.current(), operation, inbox, "", content),
                elapsed(),
            )
            reply = await self._link.post(f"/v1/{operation}", sealed, wire.REPLY)
            return json.loads(reply.payload), left

        return await self._link.patiently(attempt)

    async def _send_next(
        self, session: _Session, destination: str, key: str, content: bytes
    ) -> Receipt:
        async with session.turn:
            if session.fenced:
                raise Fenced(session.fenced)
            sealed = session.in_doubt
            # Only the first of a session can be verified whatever the site remembers.
            if sealed and (session.last or not self._is_same(sealed, key, content)):
                session.epoch, session.last, sealed = session.epoch + 1, None, None
            session.in_doubt = sealed = sealed or seal(
                self._credential.current(),
                wire.ORDERED,
                destination,
                key,
                content,
                session.epoch,
                session.last,
            )
            try:
                receipt = await self._deliver(sealed)
            except Fenced as error:
                session.fenced = str(error)
                raise
            session.last, session.in_doubt = sealed.envelope._replace(payload=b""), None
            return receipt

    def _is_same(self, sealed: Sealed, key: str, content: bytes) -> bool:
        envelope, credential = sealed
        now = key, content, self._credential.current()
        return (envelope.effect_id, envelope.payload, credential) == now

    async def _deliver(self, sealed: Sealed) -> Receipt:
        link = self._link
        receipt = await link.patiently(lambda: link.post("/v1/messages", sealed, wire.RECEIPT))
        id = json.loads(receipt.payload)["id"]
        return Receipt(id, wire.dump(receipt).decode(), sealed.envelope.payload_digest)
