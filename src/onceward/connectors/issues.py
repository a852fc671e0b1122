"""Issues and comments on GitHub and Gitea."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .. import ABSENT, App, Invalid, Tool
from .._core.effect.contract import seconds
from ._forge import RETAINED, Forge, Post, checked_number, issues_of, marked
from ._forge_records import Posts
from ._kinds import of_kind
from ._records import declare_records

__all__ = ["Issues"]


class Issues:
    """Declares the tools `open` and `comment`, which are async unless `blocking`."""

    open: Tool[..., Any]
    comment: Tool[..., Any]

    def __init__(
        self,
        app: App,
        url: str,
        token: str | Callable[[], str],
        *,
        name: str = "issues",
        blocking: bool = False,
        timeout: float | timedelta = 30,
        wait: float | timedelta = 60,
        approval: bool | Callable[..., bool] = False,
        settles_in: float | timedelta | None = None,
        author: str | None = None,
        reconcile_every: float | timedelta | None = 600,
    ) -> None:
        """`url` is the root of the API, which for Gitea ends in /api/v1.

        Neither service bounds how late a request can land, so `settles_in` is yours to promise.
        `author` is the login of a token that may not ask for its own, as a GitHub App's.
        `reconcile_every` is how often recent posts are listed to find duplicates. None is never.
        """
        forge = Forge(url, token, author, seconds("timeout", timeout))
        terms: dict[str, Any] = {"timeout": timeout, "wait": wait, "settles_in": settles_in}

        def declare(function: Callable[..., Any], key: Callable[..., Any]) -> Tool[..., Any]:
            full = f"{name}.{function.__name__}"
            tool = of_kind(function, full, blocking)
            return app.tool(tool, name=full, key=key, visible=True, approval=approval, **terms)

        def open(repo: str, key: str, title: str, body: str = "") -> dict[str, Any]:
            """Open an issue in the repository OWNER/NAME, once per key. Gives its number and url.

            The key names what the issue is about, such as an incident's id.
            """
            content = {"title": title, "body": marked(body)}
            made: Post = forge.call(
                "POST", issues_of(repo), lambda r: _issue(r.json()), json=content
            )
            return made

        def find_issue(repo: str) -> Any:
            found = forge.find(issues_of(repo), is_issue=True)
            return _issue(found) if found else ABSENT

        def close(result: dict[str, Any], repo: str) -> Any:
            return _issue(forge.close_issue(repo, result["number"]))

        def comment(repo: str, number: int, key: str, body: str) -> dict[str, Any]:
            """Comment on an issue or a pull request, once per key. Gives the comment's id and url.

            The key names the occasion, such as a build's id.
            """
            path, content = f"{issues_of(repo, number)}/comments", {"body": marked(body)}
            made: Post = forge.call("POST", path, lambda r: _comment(r.json()), json=content)
            return made

        def find_comment(repo: str, number: int) -> Any:
            found = forge.find(f"{issues_of(repo, number)}/comments", is_issue=False)
            return _comment(found) if found else ABSENT

        def delete(result: dict[str, Any], repo: str, number: int, body: str) -> None:
            forge.delete_comment(repo, number, result["id"], body)

        self.open = declare(open, lambda repo, key: (_checked(repo), _given(key)))
        self.open.lookup(retained_for=RETAINED)(find_issue)
        self.open.undo(name=f"{name}.open.close", idempotent=True, **terms)(close)

        self.comment = declare(
            comment, lambda repo, number, key: (_checked(repo), checked_number(number), _given(key))
        )
        self.comment.lookup(retained_for=RETAINED)(find_comment)
        self.comment.undo(name=f"{name}.comment.delete", idempotent=True, **terms)(delete)

        declare_records(self.open, Posts(forge, _issue, is_issue=True), reconcile_every)
        declare_records(self.comment, Posts(forge, _comment, is_issue=False), reconcile_every)


def _checked(repo: str) -> str:
    """Both services ignore the case of a name, so another spelling is no other key."""
    issues_of(repo)
    return repo.lower()


def _given(key: str) -> str:
    """The runtime refuses a key only if all its parts are empty."""
    if key in (None, ""):
        raise Invalid("The key is empty, so it would stand for every post alike.")
    return key


def _issue(post: Post) -> Post:
    return {"number": post["number"], "url": post["html_url"]}


def _comment(post: Post) -> Post:
    return {"id": post["id"], "url": post["html_url"]}
