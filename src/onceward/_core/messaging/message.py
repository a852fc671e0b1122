"""A message and its lane: the state that their records add up to, and what may happen next."""

import re
from typing import ClassVar, NamedTuple

from ..backoff import Backoff
from ..errors import Conflict, Invalid
from ..records.identity import canonical, checked_name, digest, same, shorten
from ..records.plain import BUS, Changes, Plain
from ..records.pruned import Pruned
from ..records.types import Fact, Impossible, Json, Now, Record, Row

LONGEST_KEY = 512
LONGEST_RELAYED_KEY = 1024  # a relay puts the first producer's name before the key
BACKOFF = Backoff(0.25, 300.0)

REPLIES = "replies:"  # before a destination: its asks that another site has, and is yet to answer

SUSPECT = 2  # after this many lost claims a message runs alone, so that it harms no other
MOST_LOST = 5


_ID = re.compile(r"msg-[0-9a-f]{32}")
_ARRIVAL = re.compile(r"arrival-[0-9a-f]{32}")


class Origin(NamedTuple):
    """What came from outside the ledger."""

    original: Json  # exactly what was sealed or signed
    key_version: int | None = None  # of a remote producer


class Letter(NamedTuple):
    """A message that is yet to be recorded."""

    producer: str
    destination: str
    key: str
    payload: Json
    ordered: bool = False
    origin: Origin | None = None
    asks: bool = False  # its sender wants a reply
    waiter: str | None = None  # the full name of the workflow that its end wakes
    tenanted: bool = False  # its key starts with its tenant

    def id(self, ledger_id: str) -> str:
        return "msg-" + digest(ledger_id, self.producer, self.destination, self.key)

    @property
    def lane(self) -> str:
        return "lane:" + digest(self.producer, self.destination)


class Link(NamedTuple):
    """The place of an ordered message in its remote producer's own chain."""

    epoch: int = 0
    log_id: int = 0
    seal: str = ""
    previous: str = ""


class Said(NamedTuple):
    """The reply to an ask, or why there is none although it is done."""

    result: Json = None
    lacking: str | None = None

    @property
    def stored(self) -> dict[str, Json]:
        return {"lacking": self.lacking} if self.lacking else {"result": self.result}

    @staticmethod
    def read(body: dict[str, Json]) -> "Said":
        if "result" in body:
            return Said(body["result"])
        who = "a person marked it done" if body.get("by") else "whatever took it gives no replies"
        return Said(None, body.get("lacking", who))


class Message(Plain):
    state = "new"  # then waiting or held, and in the end done, delivered or discarded
    id = ""
    letter = Letter("", "", "", None)
    place: int | None = None
    after: str | None = None  # the message before it in its lane
    failures = 0  # since a person last had it tried again
    note = ""
    changed = 0.0
    due_at = 0.0
    decided_by: str | None = None
    retried_at = 0.0
    receipt: Json = None
    has_left = False  # it is an ask that may have been handled where no rollback of ours reaches
    is_away = False  # it is an ask that another site has, whose reply is yet to be fetched
    said: Said | None = None  # once an ask is done
    pruned: Pruned | None = None

    @property
    def finished(self) -> bool:
        return self.state in ("done", "delivered", "discarded")

    @property
    def shown_state(self) -> str:
        return "delivered" if self.is_away and self.state == "waiting" else self.state

    @property
    def queue(self) -> str:
        """Where it is claimed. No destination has a colon, so no handler gets one that is away."""
        return REPLIES * self.is_away + self.letter.destination

    @property
    def waiters(self) -> tuple[str, ...]:
        return (self.letter.waiter,) if self.letter.waiter and not self.finished else ()

    def woken(self, before: "Message") -> tuple[str, ...]:
        return before.waiters if self.finished else ()

    def row(self) -> Row:
        queue = self.queue if self.state == "waiting" else self.letter.destination
        app, lane = BUS + queue, self.letter.lane if self.place else ""
        if self.finished:
            return Row(app, None, lane, self.state)
        due, held = (None, self.changed) if self.state == "held" else (self.due_at, None)
        return Row(app, None, lane, self.state, None, due, held, place=self.place)

    def _move(self, state: str, fact: Fact) -> None:
        if self.finished or (self.state == "new") != (fact.record.kind == "sent"):
            raise Impossible(f"a record {fact.record.kind!r} of a message that is {self.state}")
        self.state, self.changed, self.due_at = state, fact.at, fact.at

    def _on_sent(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("waiting", fact)
        self.id, self.place, self.after = (
            fact.record.effect_id,
            body.get("place"),
            body.get("after"),
        )
        origin = Origin(body["original"], body.get("key_version")) if "original" in body else None
        address = body["producer"], body["destination"], body["key"]
        asking = body.get("asks", False), body.get("waiter"), body.get("tenanted", False)
        self.letter = Letter(*address, body["payload"], self.place is not None, origin, *asking)

    def _on_leaving(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("waiting", fact)
        self.has_left = True

    def _on_forwarded(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("waiting", fact)
        self.receipt, self.failures, self.is_away = body["receipt"], 0, True

    def _on_failed(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("held" if body["retry_at"] is None else "waiting", fact)
        self.failures, self.note, self.due_at = self.failures + 1, body["note"], body["retry_at"]

    def _on_done(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("delivered" if "receipt" in body else "done", fact)
        self.receipt, self.decided_by = body.get("receipt", self.receipt), body.get("by")
        self.said = Said.read(body) if self.letter.asks else None

    def _on_retried(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("waiting", fact)
        self.failures, self.decided_by, self.retried_at = 0, body["by"], fact.at
        self.is_away = False  # so an ask is forwarded again, in case the far site has lost it

    def _on_discarded(self, body: dict[str, Json], fact: Fact) -> None:
        self._move("discarded", fact)
        self.decided_by = body["by"]
        if body.get("there"):  # by the site that had it, so nobody has handled it
            self.receipt, self.has_left = None, False

    def _on_pruned(self, body: dict[str, Json], fact: Fact) -> None:
        self.id, self.pruned = fact.record.effect_id, Pruned.of(fact)
        self.state, self.created, self.changed = body["state"], body["created"], body["changed"]
        self.place, self.after = body.get("place"), body.get("behind")
        self.receipt, self.decided_by = body.get("receipt"), body.get("by")
        self.has_left = body.get("left", False)
        origin = Origin(*body["origin"]) if "origin" in body else None
        producer, destination, key = body["address"]
        ordered, asks = self.place is not None, body.get("asks", False)
        letter = Letter(producer, destination, key, body["payload"], ordered, origin, asks)
        self.letter = letter._replace(tenanted=body.get("tenanted", False))
        self.said = Said.read(body) if asks and self.state != "discarded" else None

    CHANGES: ClassVar[Changes] = {
        "sent": _on_sent,
        "leaving": _on_leaving,
        "forwarded": _on_forwarded,
        "failed": _on_failed,
        "done": _on_done,
        "retried": _on_retried,
        "discarded": _on_discarded,
        "pruned": _on_pruned,
    }


class Forgotten(Plain):
    """Lists streams that are gone for good, so that a checkpoint can tell them from a loss."""

    def _on_forgotten(self, body: dict[str, Json], fact: Fact) -> None:
        """Only `verify` has a use for the list."""

    CHANGES: ClassVar[Changes] = {"forgotten": _on_forgotten}


class Lane(Plain):
    """The ordered messages of one producer to one destination. Its last record says it all."""

    place = 0
    last: str | None = None
    link = Link()

    def _on_queued(self, body: dict[str, Json], fact: Fact) -> None:
        self.place, self.last, self.link = body["place"], body["last"], Link(*body["link"])

    CHANGES: ClassVar[Changes] = {"queued": _on_queued}


class Fenced(Conflict):
    """An ordered message comes from a session that a later one has replaced, or out of turn."""


def post(
    id: str, message: Message, lane: Lane | None, letter: Letter, link: Link | None = None
) -> tuple[Record | None, Record | None]:
    """What a letter adds to its own stream and to its lane. A repeat adds no message."""
    is_new = message.state == "new"
    if not is_new:
        require_same(message, letter)
    body = {name: getattr(letter, name) for name in ("producer", "destination", "key", "payload")}
    if letter.origin:
        body |= letter.origin._asdict()
    more = {"asks": letter.asks, "waiter": letter.waiter, "tenanted": letter.tenanted}
    body |= {name: value for name, value in more.items() if value}
    queued = None
    if lane and (is_new or (link and link != lane.link)):
        if link:
            require_next(lane.link, link)
        place, last = (lane.place + 1, id) if is_new else (lane.place, lane.last)
        body |= {"place": place, "after": lane.last}
        queued = Record("queued", id, {"place": place, "last": last, "link": list(link or Link())})
    return Record("sent", id, body) if is_new else None, queued


def require_same(message: Message, letter: Letter) -> None:
    if letter.tenanted != message.letter.tenanted:
        raise Conflict(
            f"{describe(message)} was first sent {'with no' if letter.tenanted else 'for a'} "
            "tenant, so it may be somebody else's. Nothing was sent now; use another key."
        )
    if not same(message.letter.payload, letter.payload):
        first, now = canonical(message.letter.payload), canonical(letter.payload)
        raise Conflict(
            f"{describe(message)} was first sent with another payload: it was {shorten(first)} "
            f"and is now {shorten(now)}. That message is {message.state}. Nothing was sent now; "
            "if this is a different message, give it another key.",
            effect_id=message.id,
        )
    if letter.asks and not message.letter.asks:
        raise Conflict(
            f"{describe(message)} was first sent with send, so no reply to it is kept. That "
            f"message is {message.state}. Nothing was sent now; give the ask another key.",
            effect_id=message.id,
        )


def require_next(last: Link, link: Link) -> None:
    if link.epoch < last.epoch:
        raise Fenced(f"The session {link.epoch} is fenced: {last.epoch} has replaced it.")
    expected = last.log_id + 1 if link.epoch == last.epoch else 1
    if link.log_id != expected or (expected > 1 and link.previous != last.seal):
        raise Fenced(
            f"The session {link.epoch} goes on at log_id {expected}, not {link.log_id}. "
            "Begin a new session."
        )


def leaving(message: Message) -> Record | None:
    """Written before an ask is handed out. Whoever takes it may act, and never be heard from."""
    is_due = message.letter.asks and not message.has_left
    return Record("leaving", message.id, {}) if is_due else None


def done(message: Message, receipt: Json, said: Said | None) -> Record:
    """An ask does not end with another site's receipt, and nothing else keeps a reply."""
    if receipt is not None:
        kind = "forwarded" if message.letter.asks else "done"
        return Record(kind, message.id, {"receipt": receipt})
    return Record("done", message.id, said.stored if said and message.letter.asks else {})


def discarded_there(message: Message) -> Record:
    return Record("discarded", message.id, {"by": "the far site", "there": True})


def failed(message: Message, note: str, tries: int, now: Now) -> Record:
    """It backs off, and is held once it has used its tries."""
    pause = BACKOFF.after(message.failures + 1)
    retry_at = now.latest + pause if message.failures + 1 < tries else None
    return Record("failed", message.id, {"note": shorten(note, 500), "retry_at": retry_at})


def decided(message: Message, kind: str, by: str) -> Record:
    """A person's word: `done`, `retried` or `discarded`."""
    if message.finished:
        raise Conflict(
            f"{describe(message)} is already {message.state}. Nothing was recorded.",
            effect_id=message.id,
        )
    return Record(kind, message.id, {"by": by})


def describe(message: Message) -> str:
    producer, destination, key, *_ = message.letter
    return f"The message {shorten(key, 80)!r} from {producer} to {destination} ({message.id})"


def checked_destination(destination: str) -> str:
    return checked_name("a destination", destination)


def checked_key(key: object, longest: int = LONGEST_KEY) -> str:
    """The number 7 and the text "7" are one key."""
    text = str(key) if type(key) is int and abs(key) < 1 << 128 else key
    if not isinstance(text, str) or not text or shorten(text, longest) != text:
        raise Invalid(
            f"A message's key must be a whole number, or text of 1 to {longest:,} characters "
            "with no NUL."
        )
    return text


def is_message_id(text: object) -> bool:
    return isinstance(text, str) and _ID.fullmatch(text) is not None


def is_arrival_id(text: object) -> bool:
    return isinstance(text, str) and _ARRIVAL.fullmatch(text) is not None


def is_on_bus(id: object) -> bool:
    return is_message_id(id) or is_arrival_id(id)


def message_stream(id: str) -> str:
    return "message:" + id.removeprefix("msg-")


def message_id(stream: str) -> str:
    return "msg-" + stream.removeprefix("message:")
