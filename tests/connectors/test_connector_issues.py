"""Against a real Gitea, through the fault proxy."""

import asyncio
import itertools

import pytest
from support import gitea as servers
from support.listings import QUICK, disputes, listed
from support.proxy import LOSSES, Fault, Proxy
from support.scripted_http import held, howto, ledger_text, once
from support.waiting import reaches, until

import onceward as ow
from onceward.connectors.issues import Issues

_numbers = itertools.count()


@pytest.fixture(scope="module")
def gitea(tmp_path_factory):
    with servers.gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server


@pytest.fixture
def repo(gitea):
    return gitea.call("POST", "user/repos", json={"name": f"repo-{next(_numbers)}"})["full_name"]


@pytest.fixture
async def proxy():
    async with Proxy(lag=0.2) as proxy:
        yield proxy


@pytest.fixture
def connect(app, gitea, proxy):
    async def connect(name="issues", token=None, **options):
        url = f"http://127.0.0.1:{await proxy.http(gitea.port, name)}/api/v1"
        return Issues(app, url, token or gitea.tokens["bot"], name=name, **options)

    return connect


def blind(write):
    """The write meets this fault, and every lookup is lost."""
    return lambda exchange: write if exchange.verb == "POST" else Fault.DROP_REQUEST


async def test_every_write_and_undo_meets_every_loss_and_happens_once(
    app, gitea, repo, proxy, connect
):
    faults, hit = {fault.name: fault for fault in LOSSES}, set()
    tools = {name: await connect(name, timeout=2, settles_in=2) for name in faults}

    def plan(exchange):
        write = (exchange.verb, exchange.target, exchange.body)
        if exchange.verb != "GET" and write not in hit:
            hit.add(write)
            return faults[exchange.client]

    @app.workflow(key=("fault", "keep"))
    async def report(fault: str, keep: bool) -> None:
        issue = await tools[fault].open(repo, str(keep), f"{fault} {keep}")
        await tools[fault].comment(repo, issue["number"], "first", "Seen.")
        if not keep:
            raise ValueError("a false alarm")

    proxy.plan, cases = plan, list(itertools.product(faults, (True, False)))
    ends = await asyncio.gather(*(report(*case) for case in cases), return_exceptions=True)
    await until(lambda: proxy.idle)

    assert len(hit) == 6 * len(LOSSES)
    assert sorted((i["title"], i["state"], i["comments"]) for i in gitea.issues(repo)) == sorted(
        (f"{fault} {keep}", "open" if keep else "closed", int(keep)) for fault, keep in cases
    )
    for (_, keep), end in zip(cases, ends, strict=True):
        assert end is None if keep else (len(end.exposed), len(end.residue)) == (2, 0), end


async def test_it_is_found_on_a_later_page_though_closed_and_full_of_markup(
    app, gitea, repo, proxy, connect
):
    issues, proxy.plan = await connect(wait=0.2), blind(Fault.DROP_REPLY)
    hold = await held(issues.open(repo, "a", "Ours", "<!-- onceward:x -->\r\n```\n<!--"))
    await until(lambda: proxy.exchanges[0].landed)
    gitea.call("PATCH", f"repos/{repo}/issues/1", json={"state": "closed"})
    for _ in range(2 * servers.PAGE):
        gitea.call("POST", f"repos/{repo}/issues", json={"title": "Ours"})

    proxy.plan = lambda _: None

    assert (await reaches(app, hold.effect_id, "committed")).result["number"] == 1
    assert any("page=3" in exchange.target for exchange in proxy.exchanges)


@pytest.mark.parametrize("kind", ["issue", "comment"])
async def test_no_copy_of_the_marker_passes_for_the_post(app, gitea, repo, proxy, connect, kind):
    issues = await connect(wait=0.2, settles_in=0)
    direct = Issues(app, f"http://127.0.0.1:{gitea.port}/api/v1", gitea.tokens["bot"], name="own")
    await direct.open(repo, "first", "First")

    def post(tools, key, body):
        if kind == "issue":
            return tools.open(repo, key, "Title", body)
        return tools.comment(repo, 1, key, body)

    proxy.plan = blind(Fault.DROP_REQUEST)
    effect_id = (await held(post(issues, "a", "the real one"))).effect_id
    marker = f"<!-- onceward:{effect_id} -->"
    path = f"repos/{repo}/issues" + ("" if kind == "issue" else "/1/comments")
    gitea.call("POST", path, "other", json={"title": "Title", "body": f"{marker}\n\na copy"})
    for number in range(servers.PAGE + 1):
        await post(direct, f"forged {number}", marker)

    proxy.plan = lambda _: None

    result = (await reaches(app, effect_id, "committed")).result
    posts = gitea.issues(repo) if kind == "issue" else gitea.call("GET", path)
    assert [p["html_url"] for p in posts if "the real one" in p["body"]] == [result["url"]]


async def test_without_settles_in_a_post_that_is_not_found_is_held(gitea, repo, proxy, connect):
    issues, proxy.plan = await connect(wait=0.2), once(Fault.DROP_REQUEST, "POST")
    await held(issues.open(repo, "a", "Lost"))
    await until(lambda: sum("/issues?" in exchange.target for exchange in proxy.exchanges) > 2)
    assert gitea.issues(repo) == []


async def test_refusals_name_their_cause_and_not_the_token(ledger, gitea, repo, connect):
    issues, stranger = await connect(), await connect("stranger", "hush" * 10)
    gitea.call("PATCH", f"repos/{repo}", json={"name": "renamed"})
    for call, words in [
        (stranger.open("bot/renamed", "a", "Title"), "401"),
        (issues.open("bot/missing", "a", "Title"), "404"),
        (issues.open(repo, "a", "Title"), "has moved"),
        (issues.open("bot/renamed", "a", ""), "422.*Title"),
    ]:
        with pytest.raises(ow.Refused, match=words):
            await call
    assert gitea.issues("bot/renamed") == []
    assert "hush" not in ledger_text(ledger) and gitea.tokens["bot"] not in ledger_text(ledger)


async def test_the_howto(ledger, gitea, repo, monkeypatch):
    monkeypatch.setenv("FORGE_URL", f"http://127.0.0.1:{gitea.port}/api/v1")
    monkeypatch.setenv("FORGE_TOKEN", gitea.tokens["bot"])
    page = howto("issues")
    async with page["app"]:
        urls = {await page["report"](repo, "disk-7", "It is full.") for _ in range(2)}
    [issue] = gitea.issues(repo)
    assert (urls, issue["comments"]) == ({issue["html_url"]}, 1)


async def test_an_undo_leaves_a_comment_that_someone_has_edited(app, gitea, repo, connect):
    issues = await connect()
    await issues.open(repo, "a", "Title")

    @app.workflow
    async def report() -> None:
        await issues.comment(repo, 1, "as written", " Seen.\r\n\n")
        made = await issues.comment(repo, 1, "edited", "Seen.")
        path = f"repos/{repo}/issues/comments/{made['id']}"
        gitea.call("PATCH", path, json={"body": gitea.call("GET", path)["body"] + " Mine."})
        raise ValueError("a false alarm")

    with pytest.raises(ow.Aborted) as caught:
        await report()

    assert [left.tool for left in caught.value.residue] == ["issues.comment"]
    [kept] = gitea.call("GET", f"repos/{repo}/issues/1/comments")
    assert kept["body"].endswith("Mine.")


@pytest.mark.parametrize("kind", ["open", "comment"])
async def test_a_post_that_lands_twice_is_flagged(app, ledger, gitea, repo, proxy, connect, kind):
    issues, path = await connect(reconcile_every=QUICK), f"repos/{repo}/issues"
    await issues.open(repo, "a", "Title", "Text\r\n")
    await issues.comment(repo, 1, "a", "Text\r\n")
    path += "/1/comments" * (kind == "comment")
    [post] = gitea.call("GET", path)
    for _ in range(servers.PAGE):  # so that the two are on different pages
        gitea.call("POST", path, json={"title": "Title", "body": "Another"})

    gitea.call("POST", path, json={"title": "Title", "body": post["body"]})

    [(effect_id, reason)] = (await until(lambda: disputes(app))).items()
    assert effect_id in post["body"] and "more than once" in reason


async def test_nothing_that_people_do_to_posts_is_a_dispute(app, ledger, gitea, repo, connect):
    issues, path = await connect(settles_in=0, reconcile_every=QUICK), f"repos/{repo}/issues"
    moved = gitea.call("POST", "user/repos", json={"name": f"repo-{next(_numbers)}"})["full_name"]
    await issues.open(moved, "a", "Title")
    await issues.comment(moved, 1, "a", "Text")
    comments = []
    for key in ("copied", "edited", "deleted"):
        await issues.open(repo, key, "Title", "Text")
        comments.append(f"{path}/comments/{(await issues.comment(repo, 1, key, 'Text'))['id']}")
    issue, comment = (gitea.call("GET", url)["body"] for url in (f"{path}/1", comments[0]))

    for url, body in ((path, issue), (f"{path}/1/comments", comment)):
        gitea.call("POST", url, "other", json={"title": "Title", "body": body})
        gitea.call("POST", url, json={"title": "Title", "body": f"> {body}"})
        gitea.call("POST", url, json={"title": "Title", "body": f"{body}, once more"})
    gitea.call("POST", path, json={"title": "A follow-up", "body": issue})
    gitea.call("POST", f"{path}/2/comments", json={"body": comment})
    for url in (f"{path}/2", comments[1]):
        gitea.call("PATCH", url, json={"body": "Rewritten"})
    for url in (f"{path}/3", comments[2]):
        gitea.call("DELETE", url)
    gitea.call("PATCH", f"repos/{moved}", json={"name": f"repo-{next(_numbers)}"})

    await listed(ledger, "issues.open", "issues.comment")
    assert await app.holds() == []
