"""The REST API that GitHub and Gitea share: its paths, its limits, and finding a marked post.

The lookup reads the posts that changed in the last eight days. It proves absence only if it reached
the end, saw the same pages twice where there are several, and the attempt is under a week old.
GitHub's 422 for a post that came too quickly delays that post by a minute.
"""

import re
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from .. import Invalid, NotSent, Refused, current
from ..client._link import LONGEST_RETRY_AFTER, checked_url, retry_after
from ._exchange import Rejected, Unknown
from .http import HTTP

PAGES = 10
RETAINED = timedelta(days=7)

Post = dict[str, Any]

_SEGMENT = re.compile(r"(?!\.+$)[A-Za-z0-9_.-]{1,100}")
_MARKER = re.compile(r"\s*<!-- onceward:(\S+) -->")
# Both redirect a request for a renamed repository, and carry nothing out.
_REFUSALS = (301, 307, 308, 400, 404, 410, 413, 422, 423)
_THROTTLED = re.compile("rate limit|abuse detection", re.IGNORECASE)
_TOO_QUICK = "was submitted too quickly"
_READ_ONLY = re.compile(r"\b(archived|locked)\b", re.IGNORECASE)


def issues_of(repo: str, number: int | None = None) -> str:
    """The path of a repository's issues, or of one of them."""
    parts = repo.split("/") if isinstance(repo, str) else []
    if len(parts) != 2 or not all(map(_SEGMENT.fullmatch, parts)):
        raise Invalid(f"A repository is named as OWNER/NAME, not {repo!r:.120}.")
    return f"repos/{repo}/issues" + ("" if number is None else f"/{checked_number(number)}")


def checked_number(number: int) -> int:
    if type(number) is not int or not 0 < number < 2**63:
        raise Invalid(f"The number of an issue or a comment is above zero, not {number!r:.120}.")
    return number


def marked(body: str) -> str:
    """The marker comes first, where no text can open a code block around it or pose as it."""
    return f"<!-- onceward:{current().effect_id} -->\n\n{body}"


def unmarked(body: str) -> tuple[str, str]:
    """The id in the marker that a post starts with, or "", and the rest of its text."""
    marker = _MARKER.match(body)
    return (marker[1], body[marker.end() :]) if marker else ("", body)


def same_text(shown: str, sent: object) -> bool:
    """A service may trim a text, or change its line ends."""
    return shown.split() == f"{sent}".split()


def _checked_token(token: object) -> str:
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise Invalid("The token must be one word of ASCII.")
    return token.strip()


def _server_time(response: httpx.Response) -> float | None:
    try:
        return parsedate_to_datetime(response.headers.get("date", "")).timestamp()
    except ValueError:
        return None


def _message(response: httpx.Response) -> str:
    if response.is_redirect:
        return "the repository has moved, so use its new name"
    token = response.request.headers["authorization"].split()[-1]
    return str(response.json()["message"]).replace(token, "…")


def _is_throttled(response: httpx.Response) -> bool:
    """GitHub reports its rate limits as 429, as 403, or as a 422 for new content."""
    status, headers = response.status_code, response.headers
    if status == 403:
        spent = headers.get("x-ratelimit-remaining") == "0"
        return spent or "retry-after" in headers or bool(_THROTTLED.search(response.text))
    if status == 422:
        try:
            errors = response.json()["errors"]
        except (ValueError, LookupError, TypeError):
            return False
        listed = errors if isinstance(errors, list) else []
        told = (error if isinstance(error, dict) else {"message": error} for error in listed)
        return any(e.get("code") == "abuse" or _TOO_QUICK in str(e.get("message")) for e in told)
    return status == 429


def _forbidden(response: httpx.Response) -> str:
    """The meaning of a 403 that is no rate limit."""
    if response.request.url.path.endswith("/user"):
        return "confirmed"  # it is all that an App's token is told of itself
    return "refused" if _READ_ONLY.search(response.text) else "no_access"


class _Limited(HTTP):
    def _meaning(self, response: httpx.Response) -> tuple[str | None, float]:
        """GitHub names the pause of a rate limit in three ways."""
        if not _is_throttled(response):
            forbidden = response.status_code == 403
            return (_forbidden(response), 0) if forbidden else super()._meaning(response)
        headers = response.headers
        spent = headers.get("x-ratelimit-remaining") == "0"
        if "retry-after" in headers:
            return "not_sent", retry_after(response)
        reset, now = headers.get("x-ratelimit-reset", ""), _server_time(response)
        if spent and now and re.fullmatch(r"[0-9]{1,12}", reset):
            return "not_sent", min(max(int(reset) - now, 1), LONGEST_RETRY_AFTER)
        return "not_sent", 60


class Forge:
    def __init__(
        self, url: str, token: str | Callable[[], str], author: str | None, timeout: float
    ) -> None:
        try:
            base = checked_url(url, plaintext=False)
        except Invalid:
            raise Invalid(
                "The URL must look like https://HOST/PATH. Only a loopback address can have http."
            ) from None
        if base.userinfo:
            raise Invalid("The URL takes no user or password: give a token.")
        self.is_gitea = base.path.rstrip("/").endswith("/api/v1")
        self._token = token if callable(token) else _checked_token(token)
        self.token_varies = callable(token)
        self._author = author
        secure = base.scheme == "https"
        client = httpx.Client(
            base_url=base,
            # The connect gives up before the tool does, so that it counts as not sent.
            timeout=httpx.Timeout(timeout, connect=timeout / 3),
            verify=secure or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=secure,
            # A write on a connection that the server has just closed would be unknown.
            limits=httpx.Limits(max_keepalive_connections=0),
            headers={"Accept": "application/json", "User-Agent": "onceward"},
        )
        self._http = _Limited(client, key_header=None, refused=_REFUSALS, reason=_message)

    def call(self, method: str, path: str, read: Callable[[Any], Any], **options: Any) -> Any:
        """`read` is given the response."""
        try:
            token = _checked_token(self._token() if callable(self._token) else self._token)
        except Exception as error:
            raise NotSent(f"no token was to be had ({type(error).__name__})") from None
        headers = {"Authorization": f"Bearer {token}"}
        return self._http.request(method, path, headers=headers, read=read, **options)

    def close_issue(self, repo: str, number: int) -> Post:
        """One that someone has closed already keeps the reason that they gave."""
        path = issues_of(repo, checked_number(number))
        issue: Post = self.call("GET", path, httpx.Response.json)
        if issue["state"] != "closed":
            why = {} if self.is_gitea else {"state_reason": "not_planned"}
            issue = self.call("PATCH", path, httpx.Response.json, json={"state": "closed", **why})
        if issue["state"] != "closed":
            raise Refused("the service left the issue open")
        return issue

    def delete_comment(self, repo: str, number: int, id: int, body: str) -> None:
        path = f"{issues_of(repo)}/comments/{checked_number(id)}"
        try:
            marker, text = unmarked(self.call("GET", path, httpx.Response.json)["body"] or "")
            if not (marker and same_text(text, body)):
                raise Refused("the comment has been edited since, so it was left")
            self.call("DELETE", path, lambda _: None)
        except Rejected as refusal:
            if refusal.status != 404:
                raise
            # A repository that the token may no longer see answers 404 too.
            self.call("GET", issues_of(repo, number), lambda _: None)

    def find(self, path: str, is_issue: bool) -> Post | None:
        """This account's post with the effect's marker. None only if it is certainly not listed."""
        login, since = self._account()
        params: dict[str, Any] = {"limit" if self.is_gitea else "per_page": 100, **since}
        if is_issue:
            params["state"] = "all"
            if login:
                params["created_by" if self.is_gitea else "creator"] = login
        found, pages = self._scan(path, params, login)
        if found or len(pages) == 1:
            return found
        # A deletion between two pages moves a post to the page that was already read.
        found, again = self._scan(path, params, login)
        if not found and again != pages:
            raise Unknown("the list changed while it was read")
        return found

    def author(self) -> str:
        """The login under which the token posts."""
        return self._account()[0] or self._author or ""

    def _account(self) -> tuple[str | None, dict[str, str]]:
        """The token's login if the service tells it, and a filter by the service's own clock."""
        response = self.call("GET", "user", lambda response: response)
        if not (response.is_success or self._author):
            raise Unknown("the token may not read its user. Let it, or give author=")
        login = response.json()["login"] if response.is_success else None
        now = _server_time(response)
        if now is None:
            return login, {}
        since = datetime.fromtimestamp(now, UTC) - RETAINED - timedelta(days=1)
        return login, {"since": since.strftime("%Y-%m-%dT%H:%M:%SZ")}

    def _scan(
        self, path: str, params: Any, login: str | None
    ) -> tuple[Post | None, list[list[int]]]:
        effect_id, author = current().effect_id, (login or self._author or "").lower()
        pages: list[list[int]] = []
        doubt = None
        for _ in range(PAGES):
            response = self.call("GET", path, lambda response: response, params=params)
            if not isinstance(posts := response.json(), list):
                raise Unknown("the answer is no list")
            for post in sorted(posts, key=lambda post: post["id"]):
                body = post["body"] or ""
                marker = _MARKER.match(body)
                is_own = (post["user"] or {}).get("login", "").lower() == author
                if marker and marker[1] == effect_id:
                    if is_own:
                        return post, pages
                    if login is None:
                        doubt = "a post has its marker, but not the author= that was given"
                elif is_own and not marker and f"onceward:{effect_id} " in body:
                    doubt = "a post of this account has its marker further down, as after an edit"
            pages.append([post["id"] for post in posts])
            if not (following := response.links.get("next")):
                total = response.headers.get("x-total-count", "0")
                if doubt or int(total) > len({id for page in pages for id in page}):
                    raise Unknown(doubt or "the list ends before its total")
                return None, pages
            # Only the query is taken, so that a link can lead the token nowhere else.
            params = httpx.URL(following["url"]).params
        raise Unknown(f"it is not in the first {PAGES} pages, and there are more")
