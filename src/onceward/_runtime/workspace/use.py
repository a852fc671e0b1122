"""One workspace in one run: which snapshot is taken, or gone back to, at each of its requests.

A function's files are put back to the start, and then move from point to point as its records are
replayed. A block is not run again, so its own copy stays as its last turn left it.
"""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..._core.errors import Unavailable
from ..._core.workflow.flow import Change
from ..._core.workflow.frame import Frame
from ..._core.workflow.parts import Parts
from ..._workspace.copy import Copy
from ..._workspace.files import Clash, Files
from ..._workspace.points import Point
from .receipts import CALLING

_CONFLICT = "conflict"
_TAKEN_BACK, _TANGLED = "taken back", "tangled"  # what became of a discarded part's changes


@dataclass
class _Nested:
    copy: Copy
    start: Point
    is_alone: bool = True  # nothing outside it has been at work in that copy since


class Use:
    """Its methods block, and are for one thread at a time."""

    def __init__(self, files: Files, is_block: bool, let_go: Collection[str]) -> None:
        self.files, self._points, self._is_block = files, files.points, is_block
        self._let_go = let_go
        self.main = files.copy("")
        self._forks: dict[str, Copy | None] = {}  # by branch; None once that has ended
        self._forked: dict[str, bytes] = {}  # by speculation: the files around it when it began
        self._nested: dict[str, _Nested] = {}
        self._busy: dict[str, Frame] = {}  # the steps and effects that are under way
        self._before: dict[str, tuple[Copy, bytes]] = {}  # them, where a replay could interfere
        self._strands: dict[str, set[object]] = {}  # that have been at work in each copy
        self._merges: Counter[Frame] = Counter()

    def begin(self, frame: Frame, parts: Parts, is_new: bool) -> None:
        start = self.files.opened
        if self._is_block and not is_new:
            self._resume(parts)
        elif not is_new:
            if self._points.fact("in use") and (running := self.files.stragglers()):
                raise Unavailable(
                    f"A run that died has left processes at work in {self.main.path}: "
                    f"{', '.join(map(str, running))}. It goes on once they have ended."
                )
            self.main.rewind(start)
        if not self._is_block:
            self._note("in use", "yes")
        for part in parts.path(frame.part) if is_new or not self._is_block else ():
            self._nested[part] = _Nested(self.main, start)

    def end(self) -> None:
        if not self._is_block:
            self._note("in use", "")

    def _note(self, name: str, value: str) -> None:
        with self._points.together():
            self._points.note(name, value)

    def _resume(self, parts: Parts) -> None:
        self.main.resume()
        self.take_back_call()
        for name in parts.in_state("returned"):
            is_outermost = [part for part in parts.path(name) if "/" in part] == [name]
            if is_outermost and (won := self._points.named(f"won {name}")):
                self._adopt(self.main, won)

    def copy_in(self, frame: Frame) -> Copy | None:
        """None for a branch that has lost."""
        inner: Frame | None = frame
        while inner and inner.part not in self._forks:
            inner = inner.outer
        return self._forks[inner.part] if inner else self.main

    def _visit(self, frame: Frame, strand: object) -> Copy | None:
        if copy := self.copy_in(frame):
            self._strands.setdefault(copy.name, set()).add(strand)
            around = _parts_around(frame)
            for part, nested in self._nested.items():
                nested.is_alone &= nested.copy is not copy or part in around
        return copy

    def _is_exact(self, copy: Copy) -> bool:
        """Whether all that was done to the files since the last point is replayed in order."""
        is_replayed = bool(copy.name) or not self._is_block
        return is_replayed and len(self._strands.get(copy.name, ())) <= 1

    def _go_to(self, copy: Copy, point: Point) -> Point:
        under_way = [tree for one, tree in self._before.values() if one is copy]
        return copy.go_to(point, self._is_exact(copy), under_way, self._let_go)

    def _catch_up(self, copy: Copy, point: Point) -> None:
        """Goes to an open point, and then to what the files were left as after it."""
        self._go_to(copy, point)
        if left := self._points.named(f"left {copy.name}", after=point):
            self._go_to(copy, left)

    def _pass(self, copy: Copy, name: str, label: str = "") -> Point:
        point = self._points.named(name)
        return self._go_to(copy, point) if point else copy.mark(name, label)

    # Steps and effects.

    def before_step(self, frame: Frame, strand: object, slot: str, is_recorded: bool) -> None:
        copy = self._visit(frame, strand)
        if not is_recorded:
            self._busy[slot] = frame
            if copy and self._points.outside(copy.includes):
                self._before[slot] = copy, copy.snapshot()
        elif copy and (point := self._points.named(f"step {slot}")):
            self._go_to(copy, point)

    def after_step(self, frame: Frame, strand: object, slot: str, label: str) -> None:
        self._busy.pop(slot, None)
        before = self._before.pop(slot, None)
        if (copy := self._visit(frame, strand)) and label:
            copy.mark(f"step {slot}", label, since=before[1] if before else copy.last.tree)

    def before_effect(self, frame: Frame, strand: object, slot: str, is_recorded: bool) -> None:
        """Its tool may change files, and an outcome may be recorded with no snapshot after it."""
        self._busy[slot], name = frame, f"before {slot}"
        if not (copy := self._visit(frame, strand)):
            return
        if not (is_recorded and (point := self._points.named(name))):
            self._before[slot] = copy, copy.mark(name, is_open=True).tree
        elif point.is_open:
            self._catch_up(copy, point)
            copy.keep_progress()

    def after_effect(self, frame: Frame, strand: object, slot: str, label: str) -> None:
        self._busy.pop(slot, None)
        self._before.pop(slot, None)
        if not (copy := self._visit(frame, strand)):
            return
        name, before = f"after {slot}", f"before {slot}"
        if (point := self._points.named(before)) and point.is_open:
            copy.mark(name, label, ends=before, since=point.tree)
        else:
            self._pass(copy, name, label)

    # Nested workflows, which work in the copy that they are called in.

    def enter(self, frame: Frame, strand: object) -> None:
        if not (copy := self._visit(frame, strand)):
            return
        name, nested = f"in {frame.part}", self._nested.get(frame.part)
        if self._points.fact(frame.part) == _TAKEN_BACK:  # it was cancelled, and is called again
            self._note(frame.part, "")
            self._nested[frame.part] = _Nested(copy, copy.mark(name))
        elif nested is None:
            is_alone = self._is_exact(copy) or not (self._is_block and self._points.named(name))
            self._nested[frame.part] = _Nested(copy, self._pass(copy, name), is_alone)
        elif nested.is_alone and self._is_exact(copy):
            copy.rewind(nested.start)
        else:
            nested.is_alone = False

    def leave(self, part: str, running: Collection[str], at_once: bool) -> None:
        """It has failed, or was cancelled. Its changes go now, or else after its undos."""
        if (nested := self._nested.get(part)) is None or self._points.fact(part):
            return
        others = (frame for slot, frame in self._busy.items() if slot in running)
        beside = (f for f in others if self.copy_in(f) is nested.copy)
        is_alone = nested.is_alone and all(part in _parts_around(frame) for frame in beside)
        if not is_alone and nested.copy.snapshot() != nested.start.tree:
            self._note(part, _TANGLED)
        elif at_once and is_alone and self._is_block:
            nested.copy.move(nested.start, nested.copy.snapshot(), {part: _TAKEN_BACK})
        elif at_once:
            if is_alone:
                nested.copy.rewind(nested.start)
                nested.copy.keep_progress()
            self._note(part, _TAKEN_BACK)

    def discard(self, part: str, parts: Parts, running: Collection[str]) -> bool:
        """False if its changes cannot be told from others."""
        for inner in parts.within(part):
            if self._forks.get(inner):
                self._drop(inner)
        start = self._points.named(f"in {part}")
        if self._is_block and part not in self._nested and start and not start.copy:
            self._nested[part] = _Nested(self.main, start, is_alone=False)
        self.leave(part, running, at_once=True)
        return self._points.fact(part) != _TANGLED

    # Speculative branches, which each have a fork.

    def fork(self, outer: Frame, strand: object, slot: str, branches: list[str]) -> None:
        if not (copy := self._visit(outer, strand)):
            return
        start = self._pass(copy, f"fork {slot}")
        self._forked[slot] = copy.snapshot()
        for branch in branches:
            fork = self._forks[branch] = self.files.copy(branch)
            self._strands.pop(branch, None)
            if not fork.path.exists():
                fork.fill(copy.scanner)
            fork.rewind(start)

    def win(self, outer: Frame, slot: str, branch: str, is_recorded: bool) -> bool:
        """False if the files around the branches have changed, perhaps by a loser's doing."""
        copy, fork, name = self.copy_in(outer), self._forks.get(branch), f"won {branch}"
        if copy and fork:
            if copy.snapshot() != self._forked[slot]:
                return False
            if not is_recorded or self._pass(fork, name).name != name:  # newer code has added to it
                fork.mark(name)
        return True

    def adopt(self, outer: Frame, branch: str) -> None:
        copy, won = self.copy_in(outer), self._points.named(f"won {branch}")
        if copy and won and self._forks.get(branch):
            self._adopt(copy, won)
            self._drop(branch)

    def _adopt(self, copy: Copy, won: Point) -> None:
        if not copy.includes >> won.number & 1:
            self._go_to(copy, won)
            copy.keep_progress()

    def _drop(self, branch: str) -> None:
        self._forks[branch] = None
        self.files.drop(branch)

    # What the workflow's code asks for.

    def merge(self, frame: Frame, strand: object) -> list[str]:
        if not (copy := self._visit(frame, strand)):
            return []
        self._merges[frame] += 1
        name = f"merge {frame.part} {self._merges[frame]}"
        if (copy.name or not self._is_block) and (point := self._points.named(name)):
            self._go_to(copy, point)
        else:
            paths = self.files.take_in(copy, since := copy.snapshot()).paths
            point = copy.mark(name, "merge", note=json.dumps(paths), since=since)
        return list(json.loads(point.note))

    def changes(self, frame: Frame, of_part: bool = False) -> list[Change]:
        """Since the folder was copied or merged; `of_part`, since the nested workflow began."""
        if not (copy := self.copy_in(frame)):
            return []
        nested = self._nested.get(frame.part) if of_part else None
        is_whole = nested is None or nested.start.base != copy.base
        since = copy.base if is_whole or not nested else nested.start.tree
        return self.files.changes(since, copy.snapshot())

    def news(self) -> list[Change]:
        """What others have done to the real folder, that this has not given before."""
        told, _, base = self._points.fact("told").partition(" ")
        since = bytes.fromhex(told) if base == self.main.base.hex() else self.main.base
        if (now := self.files.theirs()) != since:
            self._note("told", f"{now.hex()} {self.main.base.hex()}")
        return self.files.changes(since, now)

    # The writes of a gateway's client, each of which is made whole or not at all.

    def before_call(self) -> Path:
        """Its receipt ends it."""
        self.main.mark(CALLING, is_open=True)
        return self.main.path

    def take_back_call(self) -> None:
        if (point := self._points.named(CALLING)) and point.is_open:
            self.main.restore(point.tree)
            with self._points.together():
                self._points.end(CALLING)

    # Its end.

    def end_turn(self) -> None:
        if (tree := self.main.snapshot()) != self.main.last.tree:
            self.main.mark("turn", "end of a turn", tree=tree)

    def conclude(self) -> tuple[Point, Clash]:
        """What the commit is to apply, and what must first be mended in the files."""
        if not self._is_block and (conflict := self._points.named(_CONFLICT)):
            self._catch_up(self.main, conflict)
        tree = self.main.snapshot()
        clash = self.files.take_in(self.main, tree, only_if_needed=True)
        if clash.paths:
            return self.main.mark(_CONFLICT, _CONFLICT, is_open=True), clash
        return self.main.mark("end", "end", ends=_CONFLICT, tree=tree), clash


def _parts_around(frame: Frame | None) -> set[str]:
    return {frame.part} | _parts_around(frame.outer) if frame else set()
