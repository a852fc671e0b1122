"""A remote producer: what it may do, and which of its keys count."""

from collections.abc import Collection
from typing import ClassVar

from ..errors import Conflict, Invalid
from ..records.identity import checked_name
from ..records.plain import Changes, Plain
from ..records.types import Fact, Json, Record
from .message import Message, checked_destination
from .pair import Pair

REMOTE = "remote:"  # before its name wherever an app's could stand, so that it cannot pose as one
WEBHOOK = "webhook:"


def remote_app(app: str, producer: str) -> str:
    """The name of an app that a producer runs. No local app's can have an @."""
    return f"{app}@{producer}"


def checked_app(name: str) -> str:
    """Any name under which the ledger can have an app's work."""
    for part in name.removeprefix(REMOTE).split("@", 1):
        checked_name("an app", part)
    return name


def sender_of(app: str) -> str:
    """The `producer` of an app's messages."""
    return REMOTE + app if "@" in app else app


def behind(sender: str) -> str | None:
    """The remote producer that a message's `producer` stands for, if any."""
    return sender.removeprefix(REMOTE).rpartition("@")[2] if sender.startswith(REMOTE) else None


class Producer(Plain):
    name = ""
    sends_to: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    newest = 0  # its latest key version
    oldest = 1  # earlier versions are retired: they seal nothing new
    revoked = 0  # nor is anything handled that these and earlier ones have sealed
    revoked_at = 0.0
    pair: Pair | None = None  # the latest, if it is another site
    site_id: str | None = None  # the ledger that has been paired under its name

    def objection(self, version: int, accepted: bool = False) -> str | None:
        """Why a seal under this key version does not count. `accepted` means that it once did."""
        if not self.newest:
            return "its producer is unknown"
        if not 0 < version <= self.newest:
            return f"its producer has no key of version {version}"
        if version <= self.revoked:
            return f"its producer's key of version {version} is revoked"
        if version < self.oldest and not accepted:
            return f"its producer's key of version {version} is retired"
        return None

    def pair_state(self, now: float) -> str | None:
        """invited, expired, accepting, paired, refused or ended. None unless it is a site."""
        if (pair := self.pair) is None:
            return None
        if pair.stage != "refused" and self.objection(pair.version):
            return "ended"
        return "expired" if pair.stage == "invited" and now >= pair.expires else pair.stage

    def version_of(self, message: Message) -> int:
        """The key that one of its messages came under. That of its hosted app has no seal."""
        if origin := message.letter.origin:
            return origin.key_version or 0
        return self.revoked if message.created <= self.revoked_at else self.newest

    def _on_allowed(self, body: dict[str, Json], fact: Fact) -> None:
        self.name = body["name"]
        self.sends_to, self.reads = tuple(body["sends_to"]), tuple(body["reads"])

    def _on_keyed(self, body: dict[str, Json], fact: Fact) -> None:
        self.newest = body["version"]

    def _on_retired(self, body: dict[str, Json], fact: Fact) -> None:
        self.oldest = body["before"]

    def _on_revoked(self, body: dict[str, Json], fact: Fact) -> None:
        self.revoked, self.revoked_at = body["through"], fact.at

    def _on_dropped(self, body: dict[str, Json], fact: Fact) -> None:
        """It only says who has deleted which arrivals."""

    def _on_pairing(self, body: dict[str, Json], fact: Fact) -> None:
        self.pair = pair = Pair.read(body["pair"])
        if pair.stage == "paired" and pair.peer:
            self.site_id = pair.peer.ledger

    CHANGES: ClassVar[Changes] = {
        "allowed": _on_allowed,
        "keyed": _on_keyed,
        "retired": _on_retired,
        "revoked": _on_revoked,
        "dropped": _on_dropped,
        "pairing": _on_pairing,
    }


def producer_stream(name: str) -> str:
    return "producer:" + checked_name("a producer", name)


def allowed(name: str, sends_to: Collection[str], reads: Collection[str], by: str) -> Record:
    rights = {"sends_to": sends_to, "reads": reads}
    body = {right: sorted({*map(checked_destination, names)}) for right, names in rights.items()}
    return Record("allowed", "", {"name": name, **body, "by": by})


def keyed(version: int, by: str) -> Record:
    return Record("keyed", "", {"version": version, "by": by})


def revoked(producer: Producer, by: str) -> Record:
    return Record("revoked", "", {"through": producer.newest, "by": by})


def dropped(arrivals: Collection[str], by: str) -> Record:
    return Record("dropped", "", {"arrivals": sorted(arrivals), "by": by})


def require_known(producer: Producer, name: str) -> None:
    if not producer.newest:
        raise Invalid(f"There is no producer named {name!r}.")


def require_new(producer: Producer) -> None:
    if producer.newest:
        raise Conflict(
            f"The producer {producer.name} exists. To give it a new key, run "
            "`onceward producers rotate`."
        )
