"""When two sites may be paired, and what each records then.

A site is a producer of the other's. So its keys, its rights and their end are like any producer's.
"""

import shlex
from collections.abc import Iterable

from ..errors import Conflict, Invalid
from ..records.types import Record
from ..safety.holds import moment
from . import producer as producers
from .pair import Invitation, Pair, Peer
from .producer import Producer

LIVE = ("invited", "accepting", "paired")
ANEW = "Have a new one made with `onceward sites invite`."


def require_routes(name: str, pair: Pair, all: Iterable[Producer], now: float) -> None:
    if not (pair.receives or pair.forwards):
        raise Invalid("Nothing would cross. Name a destination with --receive or --forward.")
    if both := {*pair.receives} & {*pair.forwards}:
        raise Invalid(f"{min(both)} cannot be both received and forwarded: it would go in circles.")
    for other in all:
        is_live = other.name != name and other.pair_state(now) in LIVE
        if is_live and other.pair and (shared := {*other.pair.forwards} & {*pair.forwards}):
            raise Conflict(
                f"{min(shared)} is forwarded to {other.name}, and a message goes to one site only. "
                f"Run `onceward sites end {shlex.quote(other.name)}` first."
            )


def require_free(known: Producer, now: float) -> None:
    """An invitation that nobody has accepted gives way to a new one."""
    name = shlex.quote(known.name)
    if known.newest and known.pair is None:
        raise Conflict(f"{known.name} is the name of a producer. Give the site another name.")
    if (state := known.pair_state(now)) in ("accepting", "paired"):
        raise Conflict(f"The site {known.name} is {state}. Run `onceward sites end {name}` first.")


def require_same_site(known: Producer, all: Iterable[Producer], ledger_id: str, peer: Peer) -> None:
    """Whoever has a producer's name has its keys of messages, and can read its replies.

    So a name stands for one ledger, and a ledger has one name.
    """
    if peer.ledger == ledger_id:
        raise Invalid("A ledger cannot be paired with itself. Accept the invitation at the other.")
    if known.site_id not in (None, peer.ledger):
        raise Conflict(
            f"The name {known.name} has stood for another ledger, whose messages are still on "
            "record. Pair the sites under another name."
        )
    if not known.site_id and (former := [one for one in all if one.site_id == peer.ledger]):
        raise Conflict(
            f"That ledger is known here as {former[0].name}. Pair it under that name, or a "
            "message whose receipt was lost would arrive a second time."
        )


def require_acceptable(invitation: Invitation, pair: Pair, now: float) -> None:
    """Each site names what it lets in and out, so that neither can claim the other's messages."""
    if now >= invitation.expires:
        raise expired(invitation.expires)
    if (pair.receives, pair.forwards) != (invitation.forwards, invitation.receives):
        options = [f"--receive {shlex.quote(name)}" for name in invitation.forwards]
        options += [f"--forward {shlex.quote(name)}" for name in invitation.receives]
        raise Invalid(
            "The invitation is for other destinations. Nothing was recorded. If you agree to "
            f"them, accept it with: {' '.join(options)}"
        )


def require_unchanged(pair: Pair, address: str, *routes: tuple[str, ...]) -> None:
    """The inviting site may have the first acceptance already."""
    if (pair.address, pair.receives, pair.forwards) != (address, *routes):
        raise Conflict(
            f"The invitation has been accepted with --at {pair.address}, and the destinations "
            "that `onceward sites list` shows. Give the same again, or end that pair first."
        )


def expired(at: float) -> Conflict:
    return Conflict(f"The invitation expired at {moment(at):%Y-%m-%d %H:%M:%S}Z. {ANEW}")


def used() -> Conflict:
    return Conflict(f"The invitation has been used. {ANEW}")


def opened(known: Producer, name: str, pair: Pair, by: str) -> list[Record]:
    """An invited site has no rights until it has accepted."""
    earlier = [producers.revoked(known, by)] if known.revoked < known.newest else []
    rights = producers.allowed(name, () if pair.stage == "invited" else pair.receives, (), by)
    return [*earlier, rights, producers.keyed(pair.version, by), _record(pair, by)]


def paired(known: Producer, pair: Pair, peer: Peer, hidden: str) -> list[Record]:
    by = f"the site {known.name}"
    rights = [producers.allowed(known.name, pair.receives, (), by)] * (pair.stage == "invited")
    return [*rights, _record(pair._replace(stage="paired", peer=peer, hidden=hidden), by)]


def refused(known: Producer, pair: Pair, why: str) -> list[Record]:
    by = f"the site {known.name}"
    return [_record(pair._replace(stage="refused", why=why), by), producers.revoked(known, by)]


def _record(pair: Pair, by: str) -> Record:
    return Record("pairing", "", {"pair": pair.stored, "by": by})
