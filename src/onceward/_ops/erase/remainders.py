"""What an erasure leaves of a stream: what refuses a repeat, and what became of the work."""

from collections.abc import Callable
from dataclasses import replace

from pydantic_core import from_json, to_json

from ..._core.effect import remainder
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.isolation.resource import Resource
from ..._core.messaging.message import Said
from ..._core.records.identity import ERASED, workflow_stream
from ..._core.records.pruned import PRUNED, heading, pruned_in
from ..._core.records.types import Json, Record
from ..._core.safety import secrets
from ..._core.workflow.state import Workflow
from ..prune import remainders
from ..prune.rules import Found
from .text import OURS, Text

GONE = "it was erased"


class Eraser:
    """`is_theirs` tells the person's own streams from those that only mention them."""

    def __init__(
        self, text: Text, is_theirs: Callable[[str], bool], ledger_id: str, erasure: str
    ) -> None:
        self._text, self._is_theirs = text, is_theirs
        self._ledger_id, self._erasure = ledger_id, erasure

    def record(self, found: Found, marks: str) -> Record:
        state, is_own, id = found.state, self._is_theirs(found.name), ""
        if isinstance(state, Key) and state.latest:
            body, id = self._of_key(state, state.latest, is_own), state.latest.id
        elif isinstance(state, Workflow):
            body = self._of_workflow(state, is_own)
        elif isinstance(state, Resource):
            body = state.stored() | ({} if state.holders else {"resource": ERASED})
        else:
            body, id = remainders.of_message(state, secrets.NONE), state.id
            body["payload"] = ERASED if is_own else state.letter.payload
            if state.said:
                body = {name: body[name] for name in body.keys() - {"result", "lacking"}}
                body |= (Said(None, GONE) if is_own else state.said).stored
            if is_own:
                body["address"][2] = ERASED
                body |= {"origin": [ERASED, body["origin"][1]]} if "origin" in body else {}
        archive = earlier.archive if (earlier := pruned_in(state)) else ""
        chain = heading(found.head, marks, self._ledger_id, archive, found.changed)
        body = self._scrubbed(from_json(to_json(body)))
        return Record(PRUNED, id, body | chain | {"erasure": self._erasure})

    def _scrubbed(self, tree: Json) -> Json:
        """For what is left in any other place, such as the name of who has decided."""
        if isinstance(tree, dict):
            return {
                ERASED if self._text.is_in(name) and not name.isidentifier() else name: (
                    item if name in OURS or name == "name" else self._scrubbed(item)
                )
                for name, item in tree.items()
            }
        if isinstance(tree, list):
            return [self._scrubbed(item) for item in tree]
        return ERASED if isinstance(tree, str) and self._text.is_in(tree) else tree

    def _id(self, app: str, id: str) -> str:
        """The name of its stream stands for a workflow of theirs."""
        if id.startswith(BARE):
            return id
        stream = workflow_stream(app, id)
        return stream if self._is_theirs(stream) or self._text.is_in(id) else id

    def _of_key(self, key: Key, latest: Effect, is_own: bool) -> dict[str, Json]:
        effects = {}
        for id, effect in key.effects.items():
            twin = effect.copy()
            for one in filter(None, (twin, twin.undo)):
                self._rename(key.app, one)
                if is_own:
                    self._empty(one)
            effects[id[32:]] = remainder.stored(twin)
        name = ERASED if is_own and latest.key is not None else latest.key
        return {"app": key.app, "key": name, "effects": effects}

    def _rename(self, app: str, effect: Effect) -> None:
        effect.sender = self._id(app, effect.sender)
        effect.members = {self._id(app, id): wants for id, wants in effect.members.items()}
        if approval := effect.approval:
            askers = tuple(self._id(app, id) for id in approval.askers)
            checked_in = approval.checked_in and self._id(app, approval.checked_in)
            effect.approval = approval._replace(askers=askers, checked_in=checked_in)

    def _empty(self, effect: Effect) -> None:
        effect.args = _emptied(effect.args)
        effect.defaulted = _outermost(effect.defaulted)
        effect.contract = replace(effect.contract, secret=_secrets(effect.contract.secret))
        # Even None: a repeat's arguments can no longer be compared, so it must get no success.
        effect.result, effect.vouched = None, ""
        effect.unstorable = GONE if effect.outcome == "confirmed" else None
        effect.error = effect.look = effect.resource = None
        effect.refusal = effect.refusal and GONE
        effect.reactions = tuple(ERASED for _ in effect.reactions)
        effect.attempts = tuple(attempt._replace(note="") for attempt in effect.attempts)
        effect.reports = tuple(r._replace(result=None, note="") for r in effect.reports)
        effect.approval = effect.approval and effect.approval._replace(reason=GONE, replaced=None)
        if self._text.is_in(effect.tenant):
            effect.tenant = None  # its stream's name still tells it from any other tenant's

    def _of_workflow(self, workflow: Workflow, is_own: bool) -> dict[str, Json]:
        body = remainders.of_workflow(workflow, secrets.NONE)
        body["id"] = self._id(workflow.app, workflow.id)
        if workflow.parent:
            body["parent"] = self._id(workflow.app, workflow.parent)
        if not is_own:  # no archive has what a prune would cut short
            whole = ("args", "result", "unstorable")
            return body | {name: getattr(workflow, name) for name in whole}
        if self._text.is_in(workflow.tenant):
            del body["tenant"]
        body |= {"args": _emptied(workflow.args), "defaulted": _outermost(workflow.defaulted)}
        body |= {"result": None, "unstorable": GONE, "secret": _secrets(workflow.secret)}
        body["cause"] = workflow.cause and workflow.cause | {"message": GONE}
        body["residue"] = [item | {"reason": GONE} for item in workflow.residue]
        body["exposed"] = [item | {"reactions": []} for item in workflow.exposed]
        return body


def _emptied(args: Json) -> Json:
    return args and dict.fromkeys(args, ERASED)


def _outermost(paths: Json) -> Json:
    """A longer path can hold the keys of a mapping."""
    return paths and [path for path in paths if "/" not in path]


def _secrets(marks: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(secrets.path(secrets.argument(mark)) for mark in marks))
