"""What the inbox remembers of each operator between requests, and so from one session to the next.

Nothing here is on a disk, since typed text may be a secret.
"""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from ..._core.errors import Invalid
from . import frame, render
from . import inbox_forms as forms
from .actions import Outcome
from .frame import Visit
from .inbox_bulk import Review, Row

MOST_ENTRIES = 2000
MOST_TYPED = 8 << 20  # characters
MOST_RECEIPTS = 200
MOST_REVIEWS = 4
MOST_RESCUED = 20
LARGEST_RESCUED = 1 << 20

T = TypeVar("T")


@dataclass(slots=True)
class Receipt:
    row: Row
    page: str  # names the drawing of the page on which it was decided
    id: str = field(default_factory=secrets.token_urlsafe)
    at: float = field(default_factory=time.time)


@dataclass(slots=True)
class Memory:
    entries: dict[str, forms.Activity] = field(default_factory=dict)  # ticked or typed in, by name
    deciding: dict[str, asyncio.Task[Outcome]] = field(default_factory=dict)
    receipts: dict[str, Receipt] = field(default_factory=dict)  # both by what was decided
    reviews: dict[str, Review] = field(default_factory=dict)

    def keep(self, entries: Iterable[forms.Activity]) -> None:
        """Each takes the place of what was kept for its item.

        Only a page that has shown typed text can take it back, which an older tab has not.
        """
        for entry in entries:
            old = self.entries.pop(entry.token.name, entry)
            if not (entry.typed or entry.was_drawn or entry.page == old.page):
                entry = entry._replace(typed=old.typed, page=old.page)
            if entry.ticked or entry.typed:
                add(self.entries, entry.token.name, entry, MOST_ENTRIES)
        size = sum(entry.size for entry in self.entries.values())
        while size > MOST_TYPED:
            size -= self.entries.pop(next(iter(self.entries))).size


@dataclass(slots=True)
class Memories:
    operators: dict[str, Memory] = field(default_factory=lambda: defaultdict(Memory))
    # Forms that came with no session, by a cookie of their own, with whose they say they are.
    rescued: dict[str, tuple[str, list[forms.Activity]]] = field(default_factory=dict)


def add(kept: dict[str, T], name: str, value: T, most: int) -> None:
    """Forgets the oldest to make room."""
    kept.pop(name, None)
    kept[name] = value
    if len(kept) > most:
        del kept[next(iter(kept))]


def of(visit: Visit) -> Memory:
    """That of the operator, with anything that their browser sent while it was signed out."""
    memories: Memories = visit.request.app.state.inbox
    memory = memories.operators[visit.operator.owner]
    by, entries = memories.rescued.pop(_rescue_id(visit.request), ("", []))
    if by == visit.operator.name:
        memory.keep(entries)
    return memory


async def rescue(request: Request) -> Response | None:
    """Answers a form of the inbox whose session has ended. It only keeps the entries."""
    if request.method != "POST" or not request.url.path.startswith(render.url("/inbox/")):
        return None
    with contextlib.suppress(HTTPException, Invalid):
        form = await frame.read_form(request, LARGEST_RESCUED)
        if entries := list(forms.entries(form).values()):
            console, rescued = request.app.state.console, request.app.state.inbox.rescued
            id = known if (known := _rescue_id(request)) in rescued else secrets.token_urlsafe()
            add(rescued, id, (form.get("by", ""), entries), MOST_RESCUED)
            back = forms.with_query(frame.redirect(form.get("back")), unsent="1")
            response = frame.redirect(render.url("/sign-in", next=back))
            response.set_cookie(
                f"{console.cookie}-form",
                id,
                path=render.ROOT,
                secure=console.protected,
                httponly=True,
            )
            return response
    return None


def _rescue_id(request: Request) -> str:
    return request.cookies.get(f"{request.app.state.console.cookie}-form", "")
