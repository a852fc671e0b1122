"""What a caller wants begun, and whether that is a new run, the same work or a conflict."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Unpack, cast

from ..errors import Conflict
from ..isolation.profiles import Policy
from ..records import on_workflow
from ..records.types import Json, Record
from ..safety import secrets
from .state import Workflow


class Opening(NamedTuple):
    """What a caller wants begun. A block has no `name`."""

    id: str
    name: str | None
    args: Json = None
    defaulted: Collection[str] = ()
    keyed: bool = True
    deadline: float | None = None  # in seconds from now
    retry: bool = False
    policy: Policy = Policy()  # a function brings its own to each run, and stores only its profiles
    secret: tuple[str, ...] = ()
    tenant: str | None = None
    former_ids: Sequence[str] = ()  # under which earlier code may have begun this very work
    ownerless_ids: Sequence[str] = ()  # the same, for code that knew no tenants
    namesake: str | None = None  # one of those that has turned out to exist
    version: int = 1
    delay: float | None = None  # before it starts, in seconds from now
    not_before: float | None = None  # or else as a time


def begun(
    app: str, workflow: Workflow, opening: Opening, **more: Unpack[on_workflow.Start]
) -> Record | None:
    """The record that begins the workflow; None if it exists.

    A nested run that was undone is no outcome of its id, since its parent may have been at fault.
    Nor is a run that failed with nothing decided one for a parent, which it would make undo.
    One that left residue is run anew only by a retry: its own, or that of its parent.
    """
    anew = workflow.phase == "aborted" and (opening.retry or workflow.parent)
    anew = anew or (workflow.failed and "parent" in more)
    if workflow.phase == "residue":
        same = workflow.parent and workflow.parent == more.get("parent")
        anew = opening.retry or (same and workflow.parent_run < more["parent_run"])
    if workflow.phase != "new" and not anew:
        require_same(workflow, opening)
        return None
    body = cast(on_workflow.Begun, {"app": app, "id": opening.id, "name": opening.name, **more})
    if opening.name:
        body["args"], body["defaulted"] = opening.args, sorted(opening.defaulted)
    if policy := opening.policy.stored:
        body["policy"] = policy
    if not opening.keyed:
        body["keyed"] = False
    if opening.secret:
        body["secret"] = list(opening.secret)
    if opening.tenant:
        body["tenant"] = opening.tenant
    if opening.namesake:
        body["namesake"] = opening.namesake
    if opening.version > 1:
        body["version"] = opening.version
    return on_workflow.BEGUN("", body)


def require_same(workflow: Workflow, opening: Opening) -> None:
    if workflow.name != opening.name:
        kind = f"a run of {workflow.name}" if workflow.name else "a block"
        raise Conflict(f"The id {opening.id} is taken by {kind}.", workflow_id=opening.id)
    if workflow.tenant not in (None, opening.tenant):
        raise Conflict(
            f"The id {opening.id} is taken by another tenant. Make the tenant a part of it.",
            workflow_id=opening.id,
        )
    missing = [name for name in workflow.policy.checks if name not in opening.policy.checks]
    if missing and not workflow.finished:
        raise Conflict(
            f"The workflow {opening.id} has the check {missing[0]}. Give it again.",
            workflow_id=opening.id,
        )
    if not opening.name:
        return
    marks = (*workflow.secret, *opening.secret)
    left = workflow.defaulted
    if changes := secrets.changes(workflow.args, opening.args, opening.defaulted, marks, left):
        raise Conflict(
            f"The workflow {opening.id} was begun with other arguments: {changes}. It is "
            f"{workflow.phase}. If this is different work, give it another key.",
            workflow_id=opening.id,
        )
