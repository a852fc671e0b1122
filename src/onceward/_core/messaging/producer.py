"""A remote producer: what it may do, and which of its keys count."""

from collections.abc import Collection
from typing import ClassVar

from ..errors import Conflict, Invalid
from ..records.identity import checked_name
from ..records.plain import Changes, Plain
from ..records.types import Fact, Json, Record
from .message import Message, checked_destination

REMOTE = "remote:"  # before its name wherever an app's could stand, so that it cannot pose as one
WEBHOOK = "webhook:"


class Producer(Plain):
    name = ""
    sends_to: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    newest = 0  # its latest key version
    oldest = 1  # earlier versions are retired: they seal nothing new
    revoked = 0  # nor is anything handled that these and earlier ones have sealed
    revoked_at = 0.0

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

    CHANGES: ClassVar[Changes] = {
        "allowed": _on_allowed,
        "keyed": _on_keyed,
        "retired": _on_retired,
        "revoked": _on_revoked,
        "dropped": _on_dropped,
    }


def producer_stream(name: str) -> str:
    return "producer:" + checked_name("a producer", name)


def allowed(name: str, sends_to: Collection[str], reads: Collection[str], by: str) -> Record:
    rights = {"sends_to": sends_to, "reads": reads}
    body = {right: sorted({*map(checked_destination, names)}) for right, names in rights.items()}
    return Record("allowed", "", {"name": name, **body, "by": by})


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
