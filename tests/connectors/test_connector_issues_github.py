"""Where GitHub's docs differ from Gitea, against a stand-in."""

import asyncio
import json
import socket
import time
from contextlib import ExitStack
from email.utils import formatdate

import pytest
from support.listings import QUICK, disputes, listed
from support.scripted_http import serving
from support.waiting import reaches, until

import onceward as ow
from onceward.connectors.issues import Issues

REPO = "acme/site"


class GitHub:
    """One list of posts, newest first, two to a page. `answers` go before its own."""

    def __init__(self):
        self.posts, self.requests, self.times = [], [], []
        self.answers = {"POST": [], "GET": [], "DELETE": []}
        self.is_app = self.loses_reply = self.blind = self.are_old = False
        self.between_pages = lambda: None

    def add(self, body=None, login="Bot"):
        id = max((post["id"] for post in self.posts), default=0) + 1
        post = {"id": id, "number": id, "html_url": f"/{id}", "body": body, "state": "open"}
        self.posts.insert(0, post | {"user": {"login": login}})
        return self.posts[0]

    def sent(self, method):
        return [request for request in self.requests if request.method == method]

    def __call__(self, request):
        self.requests.append(request)
        self.times.append(time.monotonic())
        if self.answers.get(request.method):
            return self.answers[request.method].pop(0)
        if request.method == "POST":
            post = self.add()
            post |= json.loads(request.body)
            return (502, None) if self.loses_reply else (201, post)
        if request.method == "PATCH":
            self.posts[-1] |= json.loads(request.body)
            return 200, self.posts[-1]
        if self.blind:
            return 404, {"message": "Not Found"}
        if request.path == "/user":
            return (403, {"message": "Not accessible"}) if self.is_app else (200, {"login": "Bot"})
        if (id := request.path.rpartition("/")[2]).isdigit():
            return 200, next(post for post in self.posts if post["id"] == int(id))
        if "since" in request.query and self.are_old:
            return 200, []
        if start := int(request.query.get("after", 0)):
            self.between_pages()
        # As on GitHub, the link has a cursor and another path.
        link = f'<http://127.0.0.1:{self.port}/repositories/1/issues?after={start + 2}>; rel="next"'
        more = {"Link": link} if self.posts[start + 2 :] else {}
        return 200, self.posts[start : start + 2], more


@pytest.fixture
def github():
    github = GitHub()
    with serving(github) as github.port:
        yield github


@pytest.fixture
def connect(app, github):
    url = f"http://127.0.0.1:{github.port}"
    return lambda token="secret", **options: Issues(app, url, token, **options)


async def unanswered(github, issues):
    """Opens an issue whose reply is lost, and which no lookup can see yet."""
    github.loses_reply = github.blind = True
    with pytest.raises(ow.Held) as caught:
        await issues.open(REPO, "a", "Title")
    await until(lambda: github.sent("GET"))
    return caught.value.effect_id


async def stays_held(app, github, effect_id):
    github.blind, before = False, len(github.requests)
    await until(lambda: sum(r.path == "/user" for r in github.requests[before:]) > 2)
    assert (await app.status(effect_id)).state == "held"
    assert len(github.sent("POST")) == 1


PAST = 1_000_000_000
SPENT = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(PAST + 1)}


@pytest.mark.parametrize(
    "answer",
    [
        (429, None, {"Retry-After": "1"}),
        (403, None, {"Retry-After": "1"}),
        (403, None, SPENT | {"Date": formatdate(PAST, usegmt=True)}),
        (422, {"errors": [{"code": "abuse"}]}, {"Retry-After": "1"}),
    ],
)
async def test_a_rate_limit_is_waited_out(github, connect, answer):
    github.answers["POST"] = [answer]
    assert (await connect().open(REPO, "a", "Title"))["number"] == 1
    first, second = github.times
    assert second - first > 0.95


async def test_a_secondary_limit_pauses_other_effects_but_a_plain_403_refuses(github, connect):
    github.answers["POST"] = [
        (403, {"message": "The token secret may not"}),
        (403, {"message": "You have exceeded a secondary rate limit."}),
    ]
    issues = connect(wait=0.2)
    with pytest.raises(ow.Refused, match="The token … may not"):
        await issues.open(REPO, "a", "Title")
    for key, kind in (("b", "unsent"), ("c", "queued")):
        with pytest.raises(ow.Held) as caught:
            await issues.open(REPO, key, "Title")
        assert caught.value.kind == kind
    assert len(github.requests) == 2


async def test_a_deletion_between_pages_hides_nothing(app, github, connect):
    effect_id = await unanswered(github, connect(wait=0.2, settles_in=0))
    github.add(), github.add()
    github.between_pages = lambda: len(github.posts) == 3 and github.posts.pop(0)

    github.blind = False

    assert (await reaches(app, effect_id, "committed")).result["number"] == 1
    assert len(github.sent("POST")) == 1
    lists = [request for request in github.sent("GET") if request.path != "/user"]
    assert {request.path for request in lists} == {f"/repos/{REPO}/issues"}
    assert {"creator": "Bot", "state": "all", "per_page": "100"}.items() < lists[0].query.items()


async def test_a_list_too_long_to_read_proves_nothing(app, github, connect):
    effect_id = await unanswered(github, connect(wait=0.2, settles_in=0))
    for _ in range(20):
        github.add()
    await stays_held(app, github, effect_id)


async def test_a_marker_that_an_edit_moved_is_not_absent(app, github, connect):
    effect_id = await unanswered(github, connect(wait=0.2, settles_in=0))
    github.posts[0]["body"] = "Edited.\r\n" + github.posts[0]["body"]
    await stays_held(app, github, effect_id)


@pytest.mark.parametrize("author", ["bot", "misspelt", None])
async def test_an_apps_token_needs_the_right_author(app, github, connect, author):
    github.is_app, tokens = True, (f"token-{number}" for number in range(1000))
    issues = connect(lambda: next(tokens), wait=0.2, settles_in=0, author=author)
    effect_id = await unanswered(github, issues)
    if author == "bot":
        github.blind = False
        await reaches(app, effect_id, "committed")
    else:
        await stays_held(app, github, effect_id)
    assert github.requests[1].headers["authorization"] == "Bearer token-1"


async def test_a_404_for_want_of_access_is_no_deleted_comment(app, github, connect):
    issues = connect(blocking=True)

    @app.workflow
    def report() -> None:
        issues.comment(REPO, issues.open(REPO, "a", "Title")["number"], "a", "Seen.")
        github.answers["GET"] = [(404, None)] * 2
        raise ValueError("a false alarm")

    with pytest.raises(ow.Aborted) as caught:
        await asyncio.to_thread(report)

    assert [left.tool for left in caught.value.residue] == ["issues.comment"]
    assert json.loads(github.sent("PATCH")[0].body)["state_reason"] == "not_planned"


async def test_names_and_numbers_stay_in_their_segment(github, connect):
    issues = connect()
    for repo in ("a", "a/b/c", "../b", "a/..", "a/b?x", "a/b#", "a/%2e", "a/b\n", "/b", "a/é", 7):
        with pytest.raises(ow.Invalid, match="OWNER/NAME"):
            await issues.open(repo, "a", "Title")
    for number in ("1/../../2", 0, -1, True, 1.5, None):
        with pytest.raises(ow.Invalid, match="above zero"):
            await issues.comment(REPO, number, "a", "Text")
    await issues.open(REPO, "a", "Title")
    with pytest.raises(ow.Conflict):
        await issues.open(REPO.upper(), "a", "Title")
    assert len(github.requests) == 1


@pytest.mark.parametrize(
    ("url", "token", "words"),
    [
        ("http://forge.example", "hush", "Only a loopback address"),
        ("https://me:hush@forge.example", "hush", "no user or password"),
        ("http://127.0.0.1", "hush\nX: y", "one word"),
        ("http://127.0.0.1", None, "one word"),
    ],
)
def test_bad_settings_are_named_and_not_quoted(url, token, words):
    with pytest.raises(ow.Invalid, match=words) as caught:
        Issues(ow.App("shop", embedded=True), url, token)
    assert "hush" not in str(caught.value)


async def aborted(app, issues, meanwhile):
    @app.workflow
    async def report() -> None:
        await issues.open(REPO, "a", "Title")
        meanwhile()
        raise ValueError("a false alarm")

    with pytest.raises(ow.Aborted) as caught:
        await report()
    return caught.value


async def test_an_undo_keeps_the_reason_for_which_someone_closed_it(app, github, connect):
    done = {"state": "closed", "state_reason": "completed"}
    assert not (await aborted(app, connect(), lambda: github.posts[0].update(done))).residue
    assert done.items() < github.posts[0].items()


async def test_an_issue_that_stays_open_is_residue(app, github, connect):
    def ignore_the_state():
        github.answers["PATCH"] = [(200, github.posts[0])]

    assert (await aborted(app, connect(), ignore_the_state)).residue


async def test_an_empty_key_is_refused(github, connect):
    issues = connect()
    for key in ("", None):
        with pytest.raises(ow.Invalid, match="key"):
            await issues.open(REPO, key, "Title")
        with pytest.raises(ow.Invalid, match="key"):
            await issues.comment(REPO, 1, key, "Text")


async def test_a_host_that_never_answers_the_connect_is_not_sent(app):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, ExitStack() as queued:
        for _ in range(3):
            waiting = queued.enter_context(socket.socket())
            waiting.setblocking(False)
            waiting.connect_ex(full.getsockname())
        url = f"http://127.0.0.1:{full.getsockname()[1]}"
        with pytest.raises(ow.Held) as caught:
            await Issues(app, url, "secret", timeout=1.5, wait=0.2).open(REPO, "a", "Title")
    assert caught.value.kind == "unsent"


@pytest.mark.parametrize(
    ("error", "ends_in"),
    [
        ({"code": "custom", "message": "was submitted too quickly"}, ow.Held),
        ("was submitted too quickly", ow.Held),
        ({"code": "missing_field", "field": "abuse"}, ow.Aborted),
    ],
)
async def test_a_422_that_throttles_undoes_nothing(app, github, connect, error, ends_in):
    issues = connect(wait=0.2)

    @app.workflow
    async def report() -> None:
        await issues.open(REPO, "a", "Title")
        github.answers["POST"] = [(422, {"message": "Validation Failed", "errors": [error]})]
        await issues.comment(REPO, 1, "a", "Details")

    with pytest.raises(ends_in):
        await report()
    assert github.posts[0]["state"] == ("open" if ends_in is ow.Held else "closed")


async def test_an_apps_token_proves_absence_among_many_old_issues(github, connect):
    github.is_app = github.are_old = True
    for _ in range(30):
        github.add(login="someone")
    github.answers["POST"] = [(502, None)]
    assert (await connect(settles_in=0, author="bot").open(REPO, "a", "Title"))["number"] == 31


@pytest.mark.parametrize(("status", "method"), [(401, "GET"), (401, "PATCH"), (403, "PATCH")])
async def test_an_undo_outlasts_a_token_that_is_turned_away(app, github, connect, status, method):
    def expire():
        github.answers[method] = [(status, {"message": "Resource not accessible"})]

    assert not (await aborted(app, connect(), expire)).residue
    assert github.posts[0]["state"] == "closed"


async def test_a_post_that_is_pushed_onto_the_next_page_is_one_post(app, ledger, github, connect):
    await connect(reconcile_every=QUICK).open(REPO, "a", "Title")
    github.add(), github.posts.append(github.posts[0] | {"id": 0})
    github.between_pages = lambda: len(github.posts) == 3 and github.add()

    await listed(ledger, "issues.open")

    assert (len(github.posts), await app.holds()) == (4, [])


async def test_a_listing_uses_each_tenants_token_and_an_apps_author(app, github, connect):
    github.is_app = True
    issues = connect(lambda: ow.current().tenant, author="bot", reconcile_every=QUICK)
    for tenant in ("east", "west"):
        with ow.tenant(tenant):
            await issues.open(f"{tenant}/site", "a", "Title")

    github.add(github.posts[0]["body"]).update(title="Title")

    [effect_id] = await until(lambda: disputes(app))
    assert effect_id in github.posts[0]["body"]
    asked = {(r.path, r.headers["authorization"]) for r in github.requests if r.path != "/user"}
    assert asked == {(f"/repos/{name}/site/issues", f"Bearer {name}") for name in ("east", "west")}


async def test_a_busy_repository_is_read_in_part(app, ledger, github, connect, caplog):
    await connect(settles_in=0, reconcile_every=QUICK).open(REPO, "a", "Title")
    for _ in range(30):
        github.add()

    await listed(ledger, "issues.open")

    assert await app.holds() == []
    assert "issues.open has too many records" in caplog.text
    assert max(int(request.query.get("after", 0)) for request in github.requests) == 18


async def test_a_listing_fails_only_if_no_token_is_to_be_had(app, ledger, github, connect):
    tokens = {"east": "one", "west": "two"}
    issues = connect(lambda: tokens[ow.current().tenant], reconcile_every=QUICK)
    for tenant in tokens:
        with ow.tenant(tenant):
            await issues.open(REPO, "a", "Title")
    del tokens["west"]

    github.add(github.posts[-1]["body"]).update(title="Title")

    await until(lambda: disputes(app))
    tokens.clear()
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.listings WHERE failure > ''"))
