"""Keeps the parts of one workflow from losing each other's updates. They share its claim."""

from ..._core.isolation.profiles import unsafe
from ..._core.isolation.read_set import Read
from ..._core.records.identity import shorten
from ..._core.workflow.release import rank
from ..._core.workflow.state import Staged
from .run import Run


class _Readers:
    """Tells which part's reads of a resource a write rests on: the innermost around it."""

    def __init__(self, run: Run, name: str) -> None:
        workflow = run.workflow
        self._parts = parts = workflow.parts
        staged = {**workflow.staged, **run.staged}.values()
        writers = {
            a.part for a in workflow.asks.values() if run.effect(a.effect_id).resource == name
        }
        writers |= {item.part for item in staged if item.request.resource == name}
        self._writing = {outer for part in writers for outer in parts.path(part)}

    def _owner(self, part: str) -> str:
        """A helper that only reads has handed what it read to its caller."""
        while part and part not in self._writing and self._parts.all[part].state == "returned":
            part = self._parts.all[part].parent
        return part

    def basis(self, part: str, reads: list[Read]) -> tuple[str | None, list[Read]]:
        for outer in (*self._parts.path(part), ""):
            if own := [read for read in reads if outer in (read.part, self._owner(read.part))]:
                return outer, own
        return None, []


def _bases(run: Run, name: str, part: str) -> tuple[int | None, set[str]]:
    """How many requests there were by the reads behind a write, and who else writes on those."""
    workflow = run.workflow
    parts, reads = workflow.parts, workflow.reads if run.is_block else run.replayed
    if not parts.all:
        return None, set()
    readers = _Readers(run, name)
    ours, own = readers.basis(part, reads.counting(name, part, parts))
    made = [read for read in workflow.reads.made if read.resource == name]
    alike = {other for other in (*parts.all, "") if readers.basis(other, made)[0] == ours}
    return min((read.asks for read in own), default=None), {part, *alike}


def overtaken(run: Run, name: str, part: str) -> bool:
    """Whether another part has written since the read. The version tells only of workflows."""
    parts, (mark, alike) = run.workflow.parts, _bases(run, name, part)
    for slot, ask in list(run.workflow.asks.items())[mark:] if mark is not None else ():
        if ask.part in alike or parts.dropped(ask.part) or parts.rivals(part, ask.part):
            continue
        # A re-run meets writes that followed this one: those inside its part, or after its end.
        later = not part or part in parts.path(ask.part) or parts.all[part].state == "returned"
        if later and slot not in run.asked and (part or not run.is_block):
            continue
        effect = run.effect(ask.effect_id)
        if effect.resource == name and effect.state != "refused":
            return True
    return False


def require_no_hidden_write(run: Run, item: Staged, staging: bool = False) -> None:
    """A staged write is seen by no read, and goes out in an order of the commit's choosing."""
    contract, name, parts = item.request.contract, item.request.resource or "", run.workflow.parts
    mark, alike = _bases(run, name, item.part)
    for earlier in {**run.workflow.staged, **run.staged}.values():
        theirs = earlier.request.contract
        if earlier.request.resource != name or earlier.name == item.name:
            continue
        if parts.dropped(earlier.part) or parts.alternatives(item.part, earlier.part):
            continue
        both = f"{contract.tool} follows a staged {theirs.tool} on {shorten(name)!r}"
        if mark is not None and earlier.part not in alike:
            raise unsafe(f"{both}, which its read cannot have seen. Stage one write", run.id)
        commute = contract.commutes and contract.commutes == theirs.commutes
        if staging and rank(contract) < rank(theirs) and not commute:
            raise unsafe(f"{both}, but a commit would release it first", run.id)
