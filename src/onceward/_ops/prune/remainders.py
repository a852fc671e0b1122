"""What is left of a stream: enough to answer a repeat, with no secret and no large value."""

from collections.abc import Collection
from dataclasses import replace

from ..._core.effect import remainder
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.isolation.resource import Resource
from ..._core.messaging.message import Message, Said
from ..._core.records.identity import canonical, is_stand_in, plain, stand_in
from ..._core.records.pruned import PRUNED, heading
from ..._core.records.types import Json, Record
from ..._core.safety import secrets
from ..._core.workflow import waits
from ..._core.workflow.state import REMAINING, Workflow
from .rules import Found

LONGEST_ARGUMENT = 40  # characters of JSON; a stand-in is a little shorter
LONGEST_RESULT = 1000

_GONE = "it was pruned, and is only in the archive"


def record(
    found: Found, marks: str, ledger_id: str, archive: str, nearby: secrets.Secrets
) -> Record:
    """`nearby` are the secrets of the work around it, which it may repeat."""
    state, body = found.state, heading(found.head, marks, ledger_id, archive, found.changed)
    if isinstance(state, Key) and (latest := state.latest):
        lean = {id[32:]: remainder.stored(_lean(e, nearby)) for id, e in state.effects.items()}
        body |= {"app": state.app, "key": latest.key, "effects": lean}
        return Record(PRUNED, latest.id, body)
    if isinstance(state, Workflow):
        return Record(PRUNED, "", of_workflow(state, secrets.of(state) | nearby) | body)
    if isinstance(state, Resource):
        return Record(PRUNED, "", state.stored() | body)
    return Record(PRUNED, state.id, of_message(state, nearby) | body)


def _short(value: Json, secret: bool = False) -> Json:
    if value is None or is_stand_in(value):
        return value
    return stand_in(value) if secret or len(canonical(value)) > LONGEST_ARGUMENT else value


def _secret(marks: Collection[str], hidden: secrets.Secrets, *versions: Json) -> list[str]:
    """The arguments that hold or repeat a secret, which could be guessed from their stand-ins."""
    names = [secrets.argument(mark) for mark in marks]
    for args in filter(None, versions):
        shown = secrets.masked(args, marks, hidden)
        names += (name for name, value in args.items() if shown[name] != plain(value))
    return list(dict.fromkeys(names))


def _args(args: Json, secret: Collection[str]) -> Json:
    return args and {name: _short(value, name in secret) for name, value in args.items()}


def _fits(result: Json, hidden: secrets.Secrets) -> bool:
    return len(canonical(result)) <= LONGEST_RESULT and hidden.value(result) == result


def _lean(effect: Effect, nearby: secrets.Secrets) -> Effect:
    if effect.contract.confirm and effect.state == "confirmed":
        return effect  # whoever shares a reservation confirms it with its arguments and result
    hidden, approval = secrets.of(effect) | nearby, effect.approval
    secret = _secret(effect.contract.secret, hidden, effect.args, approval and approval.replaced)
    lean = secrets.shown(effect, nearby).copy()
    lean.args = _args(effect.args, secret)
    lean.contract = replace(effect.contract, secret=tuple(map(secrets.path, secret)))
    if approval:
        first = _args(approval.replaced, secret)
        lean.approval = approval._replace(replaced=first, reason=hidden.text(approval.reason))
    for short, full in ((lean, effect), (lean.undo, effect.undo)):
        if short and full and _fits(full.result, hidden):
            short.result = full.result
        elif short:
            short.result, short.unstorable = None, _GONE
    return lean


def of_workflow(workflow: Workflow, hidden: secrets.Secrets) -> dict[str, Json]:
    body = {name: getattr(workflow, name) for name in REMAINING}
    secret = _secret(workflow.secret, hidden, workflow.args)
    body["args"] = _args(workflow.args, secret)
    if not _fits(workflow.result, hidden):
        body |= {"result": None, "unstorable": _GONE}
    if workflow.cause:
        body["cause"] = workflow.cause | {"message": hidden.text(workflow.cause["message"])}
    if workflow.residue:
        body["residue"] = [r | {"reason": hidden.text(r["reason"])} for r in workflow.residue]
    body = {name: value for name, value in body.items() if value != getattr(Workflow, name)}

    asks = workflow.kept()
    kept = dict.fromkeys(ask.effect_id for ask in asks.values())
    required = {ask.effect_id for slot, ask in asks.items() if slot not in workflow.excused}
    more = {
        "number": workflow.number > 1 and workflow.number,
        "born": workflow.number > 1 and workflow.born,
        "secret": tuple(map(secrets.path, secret)),
        "require": workflow.policy.require,
        "signals": _signals(workflow),
        "dropped": [id for id in workflow.effect_ids if id not in kept],
        "excused": [id for id in kept if id not in required],
    }
    return body | {"effects": list(kept)} | {name: value for name, value in more.items() if value}


def _signals(workflow: Workflow) -> list[str]:
    """Their keys go on refusing repeats. One that a retry would have taken can be sent anew."""
    untaken = () if workflow.phase == "committed" else workflow.waits.untaken
    lost = {waits.identity(signal.name, signal.key) for signal in untaken if not signal.to}
    return [known for known in workflow.waits.payloads if known not in lost]


def of_message(message: Message, hidden: secrets.Secrets) -> dict[str, Json]:
    *address, payload, _, origin, asks, _, tenanted = message.letter
    more = {
        "place": message.place,
        "behind": message.after,
        "tenanted": tenanted or None,
        "left": message.has_left or None,
        "by": message.decided_by,
        "receipt": message.receipt,
        "origin": origin and [_short(origin.original), origin.key_version],
    }
    body = {"state": message.state, "created": message.created, "address": address}
    if asks:
        body["asks"] = True
    if said := message.said:
        body |= (said if _fits(said.result, hidden) else Said(None, _GONE)).stored
    return body | {"payload": _short(payload)} | {n: v for n, v in more.items() if v is not None}
