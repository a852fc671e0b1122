"""A cycle's deals, the workflows that require profiles, as a function of its seed.

About half require all three profiles. Each ends with a staged payment that has no undo, and that
the provider often refuses. One in 13 uses the black box. The two deals of a scene wait for each
other at the provider, for up to 0.6 seconds, so that they overlap. An outsider reacts to each
invitation and letter as soon as it appears.

- trip: reserves a flight and books a hotel. A check vetoes some trips, and some reservations lapse.
- party: three speculative branches each reserve a room and stage an invitation, and one wins. A
  nested workflow follows, and some fail without their parent.
- hire: a visible offer letter, and up to two effects that are approved, corrected or denied.
- race: two deals read one account, and each writes back what it read with an entry added.
- crossing: two such deals take two accounts in opposite orders. A deadlock's victim is retried.
- tips: two deals add to one account, in a commuting group.
- dirty read: a payment is built on an uncommitted write. Half of the writers then abort.
- declared dependency: the same through a read that the runtime cannot track, with `depend_on`.
- shared effect: two deals ask for one effect. It rests on earlier work of the first, which may
  abort.
- swap: each of two deals sends an effect, and then asks for the other's. They must commit together.
- hollow undo: the provider accepts an undo that takes nothing back, and `verify` must turn that
  into residue. All other undos but a reservation's cancel are verified too.
"""

import enum
import random
from dataclasses import dataclass, replace
from typing import Any

from . import terms

_COMPENSATION, _SPECULATION, _MEDIATED = (
    "compensation-safe",
    "speculation-safe",
    "externally-mediated",
)
# Only reservations go out before a strict deal is decided. The others also send what has an undo.
STRICT, EAGER, LAX = "strict", "eager", "lax"
PROFILES = {
    STRICT: (_COMPENSATION, _SPECULATION, _MEDIATED),
    EAGER: (_COMPENSATION, _MEDIATED),
    LAX: (_MEDIATED,),
}
ACCOUNTS = ("account-1", "account-2", "account-3")
ROOMS = ("east", "west", "north")
NESTED = "cater"
VAN = "both/van"  # the item that two deals share
CORRECTED_TO = terms.NEEDS_APPROVAL + 1


class Scene(enum.StrEnum):
    """One deal, or two that meet. Consecutive seeds take three each in turn, and one by chance."""

    TRIP = "trip"
    RACE = "race"
    DECLARED = "declared dependency"
    PARTY = "party"
    CROSSING = "crossing"
    HIRE = "hire"
    TIPS = "tips"
    DIRTY_READ = "dirty read"
    HOLLOW_UNDO = "hollow undo"
    SHARED = "shared effect"
    SWAP = "swap"


@dataclass(frozen=True)
class Deal:
    id: str
    scene: Scene
    function: str
    manner: str = STRICT
    kind: str = terms.DEDUPLICATING
    twists: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    partner: str = ""  # the id of the deal that it meets
    at: float = 0.0
    callers: tuple[int, ...] = (0,)

    @property
    def workflow(self) -> str:
        return f"{self.function}.{self.manner}"

    @property
    def workflow_id(self) -> str:
        return f"{self.workflow}:{self.id}"

    @property
    def partners_cart(self) -> str:
        return f"{self.partner}/cart"

    def item(self, name: str) -> str:
        return f"{self.id}/{name}"

    def owns(self, item: str) -> bool:
        return item.startswith(self.item("")) or (item == VAN and self.scene is Scene.SHARED)

    def needs(self, result: Any) -> list[tuple[str, str]]:
        """The step and item of all that must stand once it has committed, and nothing else may."""
        seat = terms.OPTION if "brief" in self.twists else terms.SEAT
        catering = [] if "no food" in self.twists else [(seat, "table"), (terms.ROOM, "kitchen")]
        own = {
            "trip": [(seat, "flight"), (terms.ROOM, "hotel")],
            "party": [(seat, result), (terms.OFFER, result), *catering],
            "hire": [(terms.OFFER, "letter"), (terms.ROOM, "desk")],
            "post": [(terms.POST, account) for account in self.accounts],
            "tip": [(terms.TIP, account) for account in self.accounts],
            "lead": [(terms.ROOM, "hall")],
            "follow": [],
            "swap": [(terms.ROOM, "cart")],
        }[self.function]
        confirms = [(terms.follower(s, terms.CONFIRM), name) for s, name in own if s == seat]
        needs = [(step, self.item(name)) for step, name in (*own, *confirms, (terms.PAY, "bill"))]
        if self.scene is Scene.SWAP:
            needs.append((terms.ROOM, self.partners_cart))
        return [*needs, (terms.ROOM, VAN)] if self.scene is Scene.SHARED else needs


def is_item(order: str) -> bool:
    return "/" in order


def draw(seed: int, workers: int, spread: float) -> list[Deal]:
    dice, scenes = random.Random(f"deals:{seed}"), list(Scene)
    chosen = [scenes[(3 * seed + n) % len(scenes)] for n in range(3)]
    chosen.append(dice.choice([s for s in scenes if s not in (*chosen, Scene.HOLLOW_UNDO)]))
    deals = []
    for scene in chosen:
        at, cast = dice.uniform(0, spread / 2), _cast(dice, scene)
        kinds = dice.choices(terms.KINDS, weights=(4, 4, 4, 1), k=len(cast))
        for number, deal in enumerate(cast):
            deals.append(
                replace(
                    deal,
                    id=f"{scene.name.lower()}-{number}",
                    partner=f"{scene.name.lower()}-{1 - number}" if len(cast) > 1 else "",
                    kind=kinds[0 if scene in (Scene.SHARED, Scene.SWAP) else number],
                    at=at,
                    callers=tuple(dice.sample(range(workers), 2 if dice.random() < 0.15 else 1)),
                )
            )
    return deals


def _cast(dice: random.Random, scene: Scene) -> list[Deal]:
    def deal(function: str, manner: str = "", *accounts: str, **chances: float) -> Deal:
        odds = {"declined": 0.25} | chances
        twists = tuple(t.replace("_", " ") for t, chance in odds.items() if dice.random() < chance)
        return Deal(
            "", scene, function, manner or dice.choice((STRICT, EAGER)), "", twists, accounts
        )

    one, other = dice.sample(ACCOUNTS, 2)
    match scene:
        case Scene.TRIP:
            return [deal("trip", over_budget=0.3, brief=0.4, slow=0.3)]
        case Scene.PARTY:
            return [deal("party", first_wins=0.5, room_taken=0.3, no_food=0.3)]
        case Scene.HIRE:
            return [deal("hire", denied=0.35, corrected=0.3, dear_desk=0.5)]
        case Scene.RACE:
            return [deal("post", "", one) for _ in range(2)]
        case Scene.CROSSING:
            return [deal("post", "", one, other), deal("post", "", other, one)]
        case Scene.TIPS:
            return [deal("tip", EAGER, one), deal("tip", "", one)]
        case Scene.DIRTY_READ:
            return [deal("post", EAGER, one, declined=0.5), deal("follow", STRICT, one, declined=0)]
        case Scene.DECLARED:
            return [deal("lead", EAGER, declined=0.5), deal("follow", STRICT, declined=0)]
        case Scene.SHARED:
            return [deal("lead", EAGER, declined=0.5), deal("follow", EAGER)]
        case Scene.SWAP:
            return [deal("swap", EAGER, declined=0) for _ in range(2)]
        case Scene.HOLLOW_UNDO:
            return [deal("lead", LAX, declined=1)]
