"""Lists the posts that recent effects have made on GitHub or Gitea.

A repository that has moved or is gone is left out, and so, with a warning, is one that turns the
token away. Closing an issue and deleting a comment make no record, so the undos have no listing.
"""

import contextlib
import contextvars
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import httpx

from .. import Attempt, Listed, NotSent, Refused
from .._app import tenants
from .._app.scope import scope
from .._core.effect.state import Effect
from .._core.records.identity import effect_id_in, plain, sent_id
from ._exchange import Rejected, Unknown
from ._forge import PAGES, Forge, Post, issues_of, same_text, unmarked
from ._records import MOST_PAGES, TooMany, log

_COMMENT_ON = re.compile(r"/(\d+)#issuecomment-\d+$")


class Posts:
    """Lists issues or comments. `result` gives what the tool returns for one."""

    def __init__(self, forge: Forge, result: Callable[[Post], Post], is_issue: bool) -> None:
        self._forge, self._result, self._is_issue = forge, result, is_issue

    def __call__(self, since: datetime, effects: list[Effect]) -> Iterator[Listed]:
        """Neither service lists an account's comments, so it reads each repository in use."""
        authors: dict[str | None, str] = {}
        left, is_cut = MOST_PAGES, False
        places, failures = self._places(effects), 0
        for (tenant, repo), sent in places.items():
            if not left:
                raise TooMany
            asking = _as_lookup_of(next(iter(sent.values())))
            try:
                if tenant not in authors:
                    authors[tenant] = asking.run(self._forge.author)
                posts, pages, more = asking.run(self._read, repo, since, authors[tenant], left)
            except (Refused, NotSent) as error:
                # One token or repository that is shut must not keep the others from being read.
                if (failures := failures + 1) == len(places):
                    raise
                log.warning("The posts in %s were not listed: %s", repo, error)
                posts, pages, more = [], 1, False
            left, is_cut = left - pages, is_cut or more
            for post in posts:
                id, text = unmarked(post["body"] or "")
                effect = sent.get(effect_id_in(id) or "")
                is_own = (post["user"] or {}).get("login", "").lower() == authors[tenant].lower()
                if effect and is_own and self._was_made_by(effect, post, text):
                    yield Listed(id, self._result(post))
        if is_cut:
            raise TooMany

    def _places(self, effects: list[Effect]) -> dict[tuple[str | None, str], dict[str, Effect]]:
        """Effects by id for each token's tenant and repository, the one last written to first."""
        places: dict[tuple[str | None, str], dict[str, Effect]] = defaultdict(dict)
        sent = [
            effect
            for effect in effects
            if not effect.pruned
            if any(attempt.seen not in ("refused", "not_sent") for attempt in effect.attempts)
        ]
        for effect in sorted(sent, key=lambda effect: -effect.attempts[-1].started):
            tenant = effect.tenant if self._forge.token_varies else None
            places[tenant, plain(effect.args)["repo"].lower()][effect.id] = effect
        return places

    def _read(
        self, repo: str, since: datetime, author: str, most: int
    ) -> tuple[list[Post], int, bool]:
        """The posts, the number of pages read, and whether there are more.

        A new post pushes an old one onto the next page too, so they are kept by id.
        """
        path = issues_of(repo) + ("" if self._is_issue else "/comments")
        params = httpx.QueryParams(self._filter(since, author))
        found: dict[int, Post] = {}
        for page in range(1, min(PAGES, most) + 1):
            response = None
            with contextlib.suppress(Rejected):  # the repository has moved, or is gone
                response = self._forge.call("GET", path, lambda reply: reply, params=params)
            if response is None or not (posts := response.json()):
                return list(found.values()), page, False
            if not isinstance(posts, list):
                raise Unknown("the answer is no list")
            found |= {post["id"]: post for post in posts}
            if following := response.links.get("next"):
                params = httpx.URL(following["url"]).params  # the token goes nowhere else
            elif not self._is_issue and len(found) < int(response.headers.get("x-total-count", 0)):
                params = params.set("page", page + 1)  # Gitea links no pages of comments
            else:
                return list(found.values()), page, False
        return list(found.values()), page, True

    def _filter(self, since: datetime, author: str) -> dict[str, Any]:
        params: dict[str, Any] = {"since": since.strftime("%Y-%m-%dT%H:%M:%SZ")}
        if self._forge.is_gitea:
            own = {"state": "all", "created_by": author}
            return params | {"limit": 100, "page": 1} | (own if self._is_issue else {})
        # GitHub's filter is not relied on to know the login of an App.
        own = {"state": "all"} | ({} if author.endswith("[bot]") else {"creator": author})
        order = {"per_page": 100, "sort": "created", "direction": "desc"}
        return params | order | (own if self._is_issue else {})

    def _was_made_by(self, effect: Effect, post: Post, text: str) -> bool:
        """It is the known result, or reads as it was sent. A person's copy has the marker too."""
        args, known = plain(effect.args), plain(effect.result)
        if effect.outcome == "confirmed" and known == self._result(post):
            return True
        if self._is_issue:
            is_alike = not post.get("pull_request") and same_text(post["title"], args["title"])
        else:
            on = _COMMENT_ON.search(post["html_url"])
            is_alike = on is not None and int(on[1]) == args["number"]
        return is_alike and same_text(text, args.get("body", ""))


def _as_lookup_of(effect: Effect) -> contextvars.Context:
    """A function that gives the token may ask whose effect it is for."""
    context, id = contextvars.copy_context(), sent_id(effect.id, effect.round)
    context.run(scope.set, Attempt(id, len(effect.attempts), effect.key, effect.tenant, False))
    context.run(tenants.ambient.set, effect.tenant)
    return context
