"""A person's approval or denial of one effect."""

from ..errors import Conflict, Invalid
from ..records import notes, on_effect
from ..records.identity import canonical, plain, same, shorten
from ..records.types import Json, Now, Record
from ..safety import secrets
from .sharing import describe
from .state import Effect
from .steps import awaits_approval

# In the reason of an approval that asks whose some earlier work was.
OWNERLESS = "key and no tenant, so it may be"


def approved(
    effect: Effect, by: str, changes: dict[str, Json], expires_in: float | None, now: Now
) -> Record:
    _require_undecided(effect, now)
    body: on_effect.Approved = {"by": by}
    if expires_in is not None:
        body["until"] = now.earliest + expires_in
    if effect.contract.secret or secrets.MASK in canonical(changes):
        real = plain(effect.args)
        shown = secrets.masked(real, effect.contract.secret, secrets.of(effect))
        changes = secrets.unmasked(changes, shown, real)
    for name, value in changes.items():
        _require_correctable(effect, name, plain(value))
    changes = {name: notes.carried_over(effect.args[name], new) for name, new in changes.items()}
    if not all(same(effect.args[name], value) for name, value in changes.items()):
        if effect.approval and (workflow := effect.approval.checked_in):
            raise Conflict(
                f"{describe(effect)} has passed the checks of {workflow} with its present "
                "arguments, so they cannot be corrected. Approve it as it is, or deny it.",
                effect_id=effect.id,
            )
        body["args"] = effect.args | changes
    return on_effect.APPROVED(effect.id, body)


def denied(effect: Effect, by: str, reason: str, now: Now) -> Record:
    _require_undecided(effect, now)
    return on_effect.DENIED(effect.id, {"by": by, "reason": secrets.of(effect).text(reason)})


def _require_undecided(effect: Effect, now: Now) -> None:
    if awaits_approval(effect, now):
        return
    if effect.approval is None:
        standing = "needs no approval"
    elif effect.approval.by and effect.state != "refused":
        standing = f"was already approved by {effect.approval.by}"
    elif effect.refusal:
        standing = f"is already refused: {effect.refusal.removesuffix('.')}"
    else:
        standing = f"is {effect.state}"
    raise Conflict(f"{describe(effect)} {standing}. Nothing was recorded.", effect_id=effect.id)


def _require_correctable(effect: Effect, name: str, value: Json) -> None:
    tool = effect.contract.tool
    if name not in effect.args:
        known = ", ".join(effect.args) or "none"
        raise Invalid(f"{tool} has no argument {shorten(str(name))!r}. It has: {known}.")
    old = plain(effect.args[name])
    if canonical(old) == canonical(value):
        return
    if effect.approval and name in effect.approval.fixed:
        raise Invalid(
            f"{name} is part of the key or the resource of {tool}, so another value would be "
            "another effect. Deny this one instead."
        )
    widened = (type(old), type(value)) == (float, int)
    if old is not None and value is not None and type(old) is not type(value) and not widened:
        if name in map(secrets.argument, effect.contract.secret):
            raise Invalid(f"{name} is secret, and its correction is a value of another type.")
        old, value = secrets.of(effect).value([old, value])
        raise Invalid(
            f"{name} is {shorten(canonical(old))}, and {shorten(repr(value))} is a value of "
            f"another type.{' Put it in quotes.' if isinstance(old, str) else ''}"
        )
