"""Effects of which the ledger may have lost records: which they are, and what clears one.

Such an effect may have been sent, undone, or followed by later generations of its key. So a repeat
under its id proves nothing, even where the provider deduplicates: it takes a survey of lookups.
"""

from ..effect.contract import POST, SIGNAL, Contract
from ..effect.evidence import Reply
from ..effect.key import Key
from ..effect.state import BARE, Effect
from ..effect.steps import survey_settles, surveyed_contract
from ..records import on_effect
from ..records.identity import canonical, sent_id
from ..records.types import Now, Record
from ..workflow.state import Workflow
from . import secrets
from .brakes import Brakes, Quarantine

LATER_GENERATIONS = 3


def covers(quarantine: Quarantine | None, contract: Contract) -> bool:
    """False where a repeat cannot take effect twice, or a person has released the tool."""
    if quarantine is None or contract.tool in (POST.tool, SIGNAL.tool, *quarantine.released):
        return False
    return not contract.idempotent or contract.undo is not None


def of_new(
    quarantine: Quarantine | None, effect: Effect, workflow: Workflow | None = None
) -> Record | None:
    """For a generation that the ledger has not seen before.

    With no key of its own or of a workflow, it cannot have the id of a lost one.
    """
    if not (quarantine and covers(quarantine, effect.contract)):
        return None
    return _suspected(quarantine, effect, effect.key is None and not (workflow and workflow.keyed))


def of_known(brakes: Brakes, key: Key, effect: Effect) -> Record | None:
    """For an effect, or an undo, that is older than the quarantine."""
    quarantine, suspicion = brakes.quarantine, effect.suspicion
    if quarantine is None or not covers(quarantine, effect.contract):
        return None
    if suspicion and suspicion.began == quarantine.began:
        return None
    original = key.undone_by(effect)
    if original and not _predates(original, effect, quarantine):
        return None
    if effect.undo or effect.pruned or effect.state in ("refused", "dropped", "undone"):
        return None
    if effect.outcome and not (effect.revocable or effect.dispute or effect.quarantined):
        return None
    return _suspected(quarantine, effect, bool(suspicion and suspicion.blind))


def _predates(original: Effect, undo: Effect, quarantine: Quarantine) -> bool:
    """An undo that is begun once its effect has been cleared, or released, is in no doubt."""
    if original.contract.tool in quarantine.released:
        return False
    return not (original.suspicion and original.suspicion.began == quarantine.began)


def _suspected(quarantine: Quarantine, effect: Effect, blind: bool) -> Record:
    began, since, until = quarantine.began, quarantine.since, quarantine.until
    return on_effect.SUSPECTED(
        effect.id, {"began": began, "since": since, "until": until, "blind": blind}
    )


def _is_nameless(key: str | None, member: str) -> bool:
    """Like calls with no key, outside any workflow, differ only in their number."""
    return key is None and member.startswith(BARE)


def renumbered(brakes: Brakes, key: Key, joining: Record) -> Record:
    """A new call with no key must not get the id of a lost one, which a provider would replay."""
    kind, id, body = joining
    if not (brakes.latest and kind == "intent" and _is_nameless(body["key"], body["by"])):
        return joining
    last = _generation(key.latest.id) if key.latest else 0
    number = max(last + 1, int(brakes.latest.began * 1e6))
    return joining._replace(effect_id=f"{id.partition('-')[0]}-{number}")


def _generation(effect_id: str) -> int:
    return int(effect_id.partition("-")[2])


def asked_id(effect: Effect) -> str:
    """What a survey asks for: the effect and, once that is known to have happened, its undo."""
    return effect.id + "u" if effect.outcome else sent_id(effect.id, effect.round)


def later_ids(effect: Effect) -> list[str]:
    """What the same operation would have been sent as, had its id come to nothing."""
    if effect.outcome:
        return [sent_id(effect.id + "u", 1)]
    ids = [sent_id(effect.id, effect.round + 1)]
    if not effect.id.endswith("u"):
        name, number = effect.id.partition("-")[0], _generation(effect.id)
        ids += [f"{name}-{number + step}" for step in range(1, LATER_GENERATIONS + 1)]
    return ids


def surveyed(key: Key, before: Effect, answers: dict[str, Reply], span: Now) -> Record | None:
    """What lookups that ran during `span` prove. `answers` are by id, and end at the first find.

    None if the question has been overtaken since it was asked about `before`.
    """
    effect = key[before.id]
    began = {e.suspicion.began for e in (before, effect) if e.suspicion}
    if len(began) > 1 or not effect.quarantined or effect.outcome != before.outcome:
        return None
    id, reply = list(answers.items())[-1]
    reply = reply._replace(note=secrets.of(effect).text(reply.note))
    body, earlier = _verdict(key, effect, id, reply, span), effect.suspicion
    if earlier and earlier.seen == "found" and reply.seen not in ("confirmed", "partial"):
        body = _found(earlier.note)  # no later answer takes a find back
    body["began"] = span.earliest
    return on_effect.SURVEYED(effect.id, body)


def _verdict(key: Key, effect: Effect, id: str, reply: Reply, span: Now) -> on_effect.Surveyed:
    subject = "its undo" if effect.outcome else "it"
    if reply.seen == "absent":
        return _absence(effect, subject, span)
    stored = reply.seen == "refused" and reply.stored
    if not stored and reply.seen not in ("confirmed", "partial"):
        return {"seen": "unknown", "note": f"the lookup of {subject}: {reply.note or reply.seen}"}
    if id != asked_id(effect):
        return _found(f"the lookup found a record of {subject} under the later id {id}")
    if reply.seen == "partial":
        return _found(f"the lookup found that only a part of {subject} happened")
    if reply.seen == "refused" and effect.outcome:
        return {"seen": "clear"}
    if reply.seen == "refused":
        return {"seen": "refused", "note": reply.note}
    if not effect.outcome and _is_an_earlier_one(key, effect, reply):
        return _found("the lookup found what may be an earlier effect under the same key")
    seen = "undone" if effect.outcome else "confirmed"
    if reply.unstorable:
        return {"seen": seen, "unstorable": reply.unstorable}
    return {"seen": seen, "result": reply.result}


def _found(note: str) -> on_effect.Surveyed:
    return {"seen": "found", "note": note}


def _is_an_earlier_one(key: Key, effect: Effect, reply: Reply) -> bool:
    """A lookup that goes by the arguments cannot tell the generations of a key apart."""
    others = (e for e in key.effects.values() if e.id != effect.id.removesuffix("u"))
    alike = (e.undo if key.undone_by(effect) else e for e in others)
    found = canonical(reply.result)
    return any(e and e.outcome == "confirmed" and canonical(e.result) == found for e in alike)


def _absence(effect: Effect, subject: str, span: Now) -> on_effect.Surveyed:
    contract, suspicion = surveyed_contract(effect), effect.suspicion
    nothing = f"the lookup of {subject} found nothing"
    if contract.settles_in is None or suspicion is None:
        return {"seen": "unproved", "note": f"{nothing}, which proves nothing with no settles_in"}
    retained = contract.retained_for
    if retained is not None and suspicion.since + retained <= span.latest:
        return {"seen": "unproved", "note": f"{nothing}, but the provider may have forgotten it"}
    if span.earliest < survey_settles(effect):
        return {"seen": "absent", "note": f"{nothing}, but a lost attempt may still land"}
    return {"seen": "clear"}


def waived(effect: Effect, by: str) -> Record | None:
    """A person's word that nothing was lost. It does not outweigh what a lookup has found."""
    if not (effect.quarantined and effect.suspicion) or effect.suspicion.seen == "found":
        return None
    if effect.outcome and not any(attempt.may_have_acted for attempt in effect.attempts):
        return None  # its attempt was lost, and so its undo may have been
    return on_effect.SURVEYED(effect.id, {"seen": "clear", "by": by})
