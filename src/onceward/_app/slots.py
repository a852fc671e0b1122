"""What identifies a step, a nested workflow or a branch, under this code and under earlier code."""

import itertools
import json
from collections.abc import Collection, Iterator

from .._core.identity import canonical, digest, formerly_given, given, plain
from .._core.records import Json
from . import scope
from .scope import InWorkflow

MOST_FORMERS = 2000


def identities(
    inside: InWorkflow, name: str, args: dict[str, Json], defaulted: Collection[str]
) -> tuple[str, Iterator[str]]:
    """That of a call now, and lazily those that it may have had before a harmless deploy."""
    text = given(args, defaulted)

    def formers() -> Iterator[str]:
        texts = dict.fromkeys((text, *formerly_given(args, defaulted)))
        for branch in branch_names(inside, inside.branch):
            yield from (digest(branch, name, one) for one in texts)

    return digest(inside.branch, name, text), itertools.islice(formers(), MOST_FORMERS)


def branch_out(
    inside: InWorkflow, name: str, args: dict[str, Json], defaulted: Collection[str]
) -> object | None:
    """Names a branch by what its first call was given, which no new default changes."""
    strand = scope.branch_out(
        inside, name, json.loads(given(args, defaulted)) if defaulted else args
    )
    now = scope.scope.get()
    if inside.run.is_rerun and isinstance(now, InWorkflow) and now.branch != inside.branch:
        inside.run.branches[now.branch] = inside.branch, name, args, defaulted
    return strand


def branch_names(inside: InWorkflow, branch: str) -> Iterator[str]:
    yield branch
    if first := inside.run.branches.get(branch):
        outer, name, args, defaulted = first
        texts = dict.fromkeys((canonical(plain(args)), *formerly_given(args, defaulted)))
        for former in branch_names(inside, outer):
            yield from (digest(former, name, text) for text in texts)
