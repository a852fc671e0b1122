"""Holds in words: what is known, and what to do next."""

import copy
import shlex
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import assert_never

from ..dedup import servers
from ..dedup.dedup import is_business_key
from ..effect.contract import is_apply
from ..effect.key import Key
from ..effect.sharing import correction, describe
from ..effect.state import BARE, Effect
from ..effect.steps import (
    awaits_approval,
    can_survey,
    is_left_half_done,
    lacks_result,
    stray_before,
)
from ..errors import Held
from ..records.envelope import VAULT_AWAY, VAULT_REFUSES
from ..records.identity import canonical, shorten
from ..records.types import Json, Now
from ..workflow.mishap import Mishap
from ..workflow.state import Workflow, WorkflowHold
from . import secrets

ABANDONED = "the database has lost records that this process had seen"
COMPLETING = (
    "Workers go on completing it, so a part that is done by hand meanwhile could happen twice. To "
    "complete or remove it yourself, first stop them, and let their last attempt settle."
)


@dataclass(frozen=True, slots=True)
class Hold:
    """Something that waits for proof or for a person."""

    effect_id: str
    """What `resolve` takes. Empty where the hold concerns no one effect."""
    kind: str
    tool: str
    reason: str
    action: str
    workflow_ids: tuple[str, ...]
    since: datetime
    args: Json = field(default=None, hash=False)
    """All the arguments of its effect, or else of its workflow, as JSON values."""
    traceback: str = field(default="", repr=False)
    """Where the workflow's code failed, if that is why it is held."""
    conversation: str | None = None
    """That of the agent which has asked for the effect."""
    key: str | None = None
    """The business key of its effect, or else of its workflow."""
    tenant: str | None = None


def shown_key(subject: Effect | Workflow) -> str | None:
    """Its business key, if it has one. An argument can be marked secret after it has made one."""
    key = subject.key
    return secrets.of(subject).text(key) if key and is_business_key(key) else None


def about(subject: Effect | Workflow, hold: Hold) -> Hold:
    """The hold with what tells it from others of its kind. `subject` is not masked yet."""
    args = copy.deepcopy(secrets.args_of(subject))
    return replace(hold, args=args, key=shown_key(subject), tenant=subject.tenant)


def as_error(hold: Hold, workflow_id: str | None) -> Held:
    # An agent's very same call joins the effect, and may be the only way to send it.
    form = " in another form" if hold.conversation else ", in this or any other form"
    return Held(
        f"{hold.reason} It is held, not failed: do not repeat it{form}. {hold.action}",
        reason=hold.reason,
        kind=hold.kind,
        effect_id=hold.effect_id or None,
        workflow_id=workflow_id,
    )


def of_effect(key: Key, effect: Effect, now: Now) -> Hold:
    original, effect = key.undone_by(effect), secrets.shown(effect)
    cause = next((other for other in key if other.dispute), None)
    subject, conversation = cause or effect, key.conversation_of((original or effect).id)
    only_when = ""
    if conversation and effect.contract.needs_run:
        only_when = (
            f"only when the conversation {shorten(conversation)!r} is resumed at this call or, if "
            "it has moved on, makes the same call again"
        )
    if cause:
        kind, reason = "disputed", f"{describe(cause)} is in dispute: {cause.dispute}."
        action = f"Put the provider's records right, then {_either(cause.id)}"
    elif effect.quarantined:
        kind, (reason, action) = "quarantined", _quarantined(effect)
    elif effect.partial:
        kind, reason = "partial", f"Only part of {describe(effect)} happened{_last_look(effect)}."
        action = f"Complete or remove that part at the provider, then {_either(effect.id)}"
        if not is_left_half_done(effect):
            action = f"{COMPLETING} Then {_either(effect.id)}"
        elif effect.contract.complete and effect.contract.settles_in is None:
            reason += " With no settles_in, its hook is not run after a lost reply."
    elif original and effect.verifying:
        kind = "unverified_undo"
        reason = f"{describe(original)} was undone, but may still stand{_last_look(effect)}."
        action = f"Look whether the undo has worked at the provider, then {_either(effect.id)}"
    elif effect.crashed:
        kind = "crashed"
        fate = "It may have happened" if effect.doubts else "It has not happened"
        reason = (
            f"The last {len(effect.losses)} attempts at {describe(effect)} each ended with the "
            f"death of their worker. {fate}."
        )
        action = (
            f"It goes on when new code starts, or an operator runs `onceward continue {effect.id}`."
        )
    elif effect.doubts and not lacks_result(key, effect):
        kind, reason = "unknown", _unknown(effect)
        action = f"Look for it at the provider, then {_either(effect.id)}"
    elif awaits_approval(effect, now):
        kind, reason = "approval", _unapproved(key, effect)
        reason += only_when and f" Once approved, it is sent {only_when}."
        action = f"An operator runs `onceward approve {effect.id}` or `onceward deny {effect.id}`."
    elif effect.state == "parked":
        kind = "resource"
        reason = f"{describe(effect)} waits for its turn at {shorten(effect.resource or '')!r}."
        action = "It goes out when the work ahead of it has ended."
    elif not effect.doubts and (stray := stray_before(key, effect, now)):
        subject, kind = stray, "unsettled"
        reason = f"{describe(effect)} waits, since an attempt at {describe(stray)} may still land."
        action = _vouch(stray.id)
    elif effect.in_queue:
        kind = "queued"
        reason = f"{describe(effect)} has not been sent: it waits for its turn at its tool."
        action = "It goes out by itself, as the tool's limits and any Retry-After allow."
    elif effect.deferred:
        kind = "paused"
        reason = f"{describe(effect)} has not been sent: its tool is paused after unknown outcomes."
        resume = f"`onceward resume {shlex.quote(effect.contract.tool)}`"
        action = f"It goes out once the provider answers again, or an operator runs {resume}."
    elif original and original.unstorable:
        subject, kind = original, "result_lost"
        reason = f"{describe(original)} is to be undone, but {_lost(original, original.unstorable)}"
        action = supply(original.id)
    elif only_when:
        kind = "unsent"
        reason = f"{describe(effect)} has not happened yet: it is sent {only_when}."
        give_up = f"gives the call up with `{_command(effect.id)} --abort`"
        if not any(member.startswith(BARE) for member in effect.members):
            give_up = "aborts its workflow"
        action = (
            "Resume it if it is still paused there. Otherwise send it any message, and its model "
            f"is asked to make the call again. Or an operator {give_up}."
        )
    else:
        why = effect.attempts[-1].note.removesuffix(".") if effect.attempts else ""
        why = why or "it needs a worker that has the tool and all of its arguments"
        kind, reason = "unsent", f"{describe(effect)} has not happened yet: {why}."
        action = "Workers go on trying to send it."
        if is_apply((original or effect).contract.tool):
            action = "A worker on the host that has its workspace goes on trying."
        elif "@" in effect.contract.tool:
            action = (
                f"A gateway in front of {servers.server_of(effect)} goes on trying to send it. If "
                "that server's token or settings have changed, find it with `onceward servers "
                f"--app {shlex.quote(key.app)}`, and say that it is the same with `--same`."
            )
    members = tuple(m for m in (original or effect).members if not m.startswith(BARE))
    waiting = (w.split(":", 2)[2] for w, id in key.waiters.items() if id == effect.id)
    workflows = tuple(dict.fromkeys((*members, *waiting)))
    since = moment(effect.troubled or effect.created)
    hold = Hold(subject.id, kind, subject.contract.tool, reason, action, workflows, since)
    return about(key[subject.id], replace(hold, conversation=conversation))


def _quarantined(effect: Effect) -> tuple[str, str]:
    suspicion, command = effect.suspicion, _command(effect.id)
    since = f"{moment(suspicion.since if suspicion else 0):%Y-%m-%d %H:%M:%S}Z"
    lost = f"in records that the ledger has lost since {since}"
    means = "Workers are asking the provider" if can_survey(effect) else "No lookup can tell"
    if suspicion and suspicion.note:
        means = f"So far, {suspicion.note.removesuffix('.')}"
    if effect.outcome:
        return (
            f"{describe(effect)} happened, but may have been undone {lost}. {means}.",
            f"Look at the provider, then an operator runs `{command} --happened` if it still "
            f"stands, or `{command} --not-happened` if it was undone.",
        )
    action = f"Look for it at the provider, under any id, then {_either(effect.id)}"
    if effect.contract.undo:
        action += " If it happened and was undone, abort its workflow before saying it did not."
    return f"{describe(effect)} may have happened {lost}. {means}.", action


def _unapproved(key: Key, effect: Effect) -> str:
    approval, arguments = effect.approval, shorten(canonical(effect.args), 1000)
    why = f"the approval by {approval.by} has expired" if approval and approval.by else ""
    why = why or (approval.reason if approval else "")
    told = f"{describe(effect)} waits for approval with the arguments {arguments}: {why}."
    for earlier in list(key.effects.values())[-2:-1]:
        if earlier.state == "confirmed" and (corrected := correction(earlier)):
            told += f" A request like it has already happened, after {corrected}."
        elif earlier.state == "refused":
            told += f" The last request like it was refused: {earlier.refusal.removesuffix('.')}."
    return told


def of_stray(effect: Effect, resource: str) -> Hold:
    """An attempt that never settles, and so keeps a resource from those who wait for it."""
    reason = f"{shorten(resource)!r} is not free: an attempt at {describe(effect)} may still land."
    since = moment(effect.confirmed_at)
    hold = Hold(effect.id, "unsettled", effect.contract.tool, reason, _vouch(effect.id), (), since)
    return about(effect, hold)


def of_wait(workflow: Workflow) -> Hold:
    kind, reason, action = workflow.waiting
    return _of_workflow(workflow, kind, reason, action, workflow.changed)


def _of_workflow(workflow: Workflow, kind: str, reason: str, action: str, since: float) -> Hold:
    reason = secrets.of(workflow).text(reason)
    return about(workflow, Hold("", kind, "", reason, action, (workflow.id,), moment(since)))


def _unknown(effect: Effect) -> str:
    contract, last = effect.contract, effect.doubts[-1]
    if last.seen == "pending":
        seen = "the provider has accepted it, and not yet carried it out"
    else:
        seen = last.note.removesuffix(".") or "no reply has been recorded"
    if contract.lookup or contract.void:
        means = f"Workers go on asking the provider{_last_look(effect)}."
        if contract.settles_in is None and not contract.void:
            means += " With no settles_in, finding nothing proves nothing."
    elif contract.records:
        means = "Workers look for it each time that they list the provider's records."
        if contract.settles_in is None:
            means += " With no settles_in, finding nothing proves nothing."
    elif not effect.wanted and not effect.revocable:
        means = "It would not be undone, so it is not sent again just to find out."
    elif contract.idempotent or contract.dedupes_for is not None:
        means = "It is sent again only while a repeat cannot take effect twice."
    else:
        means = "Its contract gives no safe way to find out."
    return f"It is unknown whether {describe(effect)} happened: {seen}. {means}"


def _last_look(effect: Effect) -> str:
    if not (look := effect.look):
        return ""
    return f" (last {look.hook}: {look.note or look.seen})"


def of_own_hold(workflow: Workflow, own_hold: WorkflowHold, effect: Effect) -> Hold:
    subject, effect = effect, secrets.shown(effect)
    command, abort = _command(effect.id), abort_command(workflow)
    if own_hold.kind == "unasked":
        reason = f"{describe(effect)} happened, but a re-run of its workflow no longer asks for it."
        action = f"An operator keeps it with `{command} --happened`, or undoes all with {abort}."
    elif own_hold.kind == "unfinished":
        reason = (
            f"{describe(effect)} belongs to a nested workflow or a branch that was begun earlier, "
            "and has not been called again."
        )
        action = (
            "Call that again. Or an operator has that part undone, and goes on without it, with "
            f"`{command} --not-happened`, or undoes all with {abort}."
        )
    elif own_hold.kind == "refused":
        reason = (
            f"{describe(effect)} was staged and cannot go out ({own_hold.detail}), after something "
            "irreversible already has."
        )
        action = (
            f"An operator has it tried again with `{command} --not-happened`, commits without it "
            f"with `{command} --happened`, or gives up with {abort}."
        )
    elif own_hold.kind == "expired":
        reason = (
            f"The reservation {describe(effect)} expired before it was confirmed, after something "
            "irreversible had gone out."
        )
        action = (
            f"What is in question is its confirm. An operator has that tried all the same with "
            f"`{command} --not-happened`, gives up with {abort}, or, having confirmed or replaced "
            f"it by hand, commits with `{command} --happened`."
        )
    elif own_hold.kind == "uncertain":
        reason = (
            f"{describe(effect)} answered with an error, and may have acted before that, so its "
            f"workflow cannot commit: {own_hold.detail}."
        )
        action = f"Look for it at the provider, then {_either(effect.id)[:-1]}, or {abort}."
    elif own_hold.kind == "residue":
        reason = f"{describe(effect)} belongs to work that was discarded, and {own_hold.detail}."
        action = f"An operator commits all the same with `{command} --happened`, or runs {abort}."
    elif own_hold.kind == "result_lost":
        reason = f"{describe(effect)} happened, but {_lost(effect, own_hold.detail)}"
        action = supply(effect.id)
    else:
        assert_never(own_hold.kind)
    since = moment(workflow.held_since(own_hold, workflow.changed))
    hold = Hold(
        effect.id, own_hold.kind, effect.contract.tool, reason, action, (workflow.id,), since
    )
    return about(subject, hold)


def of_fault(fault: str, effect_id: str, workflow_ids: tuple[str, ...], since: float) -> Hold:
    reason = f"The ledger cannot be trusted here, so nothing is done on its word: {fault}."
    action = "An operator runs `onceward verify`, and restores the record or the key that it names."
    if fault.startswith((VAULT_AWAY, VAULT_REFUSES)):
        reason = f"Nothing is done here until it is verified, and {fault}."
        action = "It goes on by itself once the vault verifies it. Nothing needs restoring."
    elif fault == ABANDONED:
        action = "The same call, made again, starts from what the ledger has now."
    return Hold(effect_id, "bad_seal", "", reason, action, workflow_ids, moment(since))


def of_stall(workflow: Workflow) -> Hold:
    reason = f"The workflow {workflow.id} cannot be run to its end. {workflow.stall}"
    action = f"Mend its code, or an operator gives it up with {abort_command(workflow)}."
    return _of_workflow(workflow, "stalled", reason, action, workflow.changed)


def of_mishap(workflow: Workflow, mishap: Mishap) -> Hold:
    go_on, abort = _about(workflow, "continue", "--only", mishap.kind), abort_command(workflow)
    if mishap.kind == "diverged":
        action = (
            "Deploy code that asks for the same again, and it goes on. Or an operator runs "
            f"{go_on}, and {mishap.then}; or undoes all with {abort}."
        )
    elif mishap.kind == "stale":
        again = f"call it again, or run {go_on}" if workflow.name else "commit it again"
        action = f"Mend those files, and {again}. Or an operator undoes all with {abort}."
    elif workflow.name is None:
        action = f"Enter it again before its deadline, or an operator undoes all with {abort}."
    else:
        when = (
            "when new code starts" if mishap.kind == "crashed" else "by itself, less and less often"
        )
        then = f", and {mishap.then}" if mishap.then else ""
        action = (
            f"It is run again {when}. An operator has it run now with {go_on}{then}; or undoes "
            f"all with {abort}."
        )
    hold = _of_workflow(workflow, mishap.kind, mishap.reason, action, mishap.since)
    return replace(hold, traceback=secrets.of(workflow).text(mishap.traceback))


def moment(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def _lost(effect: Effect, why: str) -> str:
    how = "could not be stored" if effect.unstorable and not effect.vouched else "is needed"
    return f"its result {how}: {why.removesuffix('.')}."


def _vouch(effect_id: str) -> str:
    return f"Once none can, an operator runs `{_command(effect_id)} --happened`."


def supply(effect_id: str) -> str:
    command = f"`{_command(effect_id)} --happened --result -`"
    return f"An operator supplies it with {command}, which reads JSON from standard input."


def _either(effect_id: str) -> str:
    command = _command(effect_id)
    return f"an operator runs `{command} --happened` or `{command} --not-happened`."


def abort_command(workflow: Workflow) -> str:
    return _about(workflow, "resolve", "--abort")


def _about(workflow: Workflow, command: str, *flags: str) -> str:
    """Another app may have a workflow with this id, and an id may look like an option."""
    options = [*flags, "--app", workflow.app]
    words = [*options, "--", workflow.id] if workflow.id[0] == "-" else [workflow.id, *options]
    return f"`{shlex.join(['onceward', command, *words])}`"


def _command(effect_id: str) -> str:
    return f"onceward resolve {effect_id}"
