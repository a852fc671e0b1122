"""What identifies a step, a nested workflow or a branch, under this code and under earlier code."""

import itertools
import json
from collections.abc import Collection, Iterator

from .._core.records.identity import canonical, digest, formerly_given, given, plain
from .._core.records.types import Json
from . import scope, tenants
from .scope import InWorkflow

MOST_FORMERS = 2000


def identities(
    inside: InWorkflow,
    name: str,
    args: dict[str, Json],
    defaulted: Collection[str],
    tenant: str | None,
) -> tuple[str, Iterator[str]]:
    """That of a call now, and lazily those that it may have had before a harmless deploy."""
    text, ours = given(args, defaulted), _of(tenant, inside, name)

    def formers() -> Iterator[str]:
        texts = dict.fromkeys((text, *formerly_given(args, defaulted)))
        for branch in branch_names(inside, inside.branch):
            yield from (
                digest(branch, n, one) for n in dict.fromkeys((ours, name)) for one in texts
            )

    return digest(inside.branch, ours, text), itertools.islice(formers(), MOST_FORMERS)


def branch_out(
    inside: InWorkflow, name: str, args: dict[str, Json], defaulted: Collection[str]
) -> object | None:
    """Names a branch by what its first call was given, which no new default changes."""
    strand = scope.branch_out(
        inside,
        _of(tenants.ambient.get(), inside, name),
        json.loads(given(args, defaulted)) if defaulted else args,
    )
    now = scope.scope.get()
    if inside.session.is_rerun and isinstance(now, InWorkflow) and now.branch != inside.branch:
        inside.session.branches[now.branch] = inside.branch, name, args, defaulted
    return strand


def branch_names(inside: InWorkflow, branch: str) -> Iterator[str]:
    yield branch
    if first := inside.session.branches.get(branch):
        outer, name, args, defaulted = first
        texts = dict.fromkeys((canonical(plain(args)), *formerly_given(args, defaulted)))
        for former in branch_names(inside, outer):
            yield from (digest(former, name, text) for text in texts)


def _of(tenant: str | None, inside: InWorkflow, name: str) -> str:
    """A workflow that serves several tenants must not swap their values."""
    return name if tenant in (None, inside.session.tenant) else f"{name}@{tenant}"
