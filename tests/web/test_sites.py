"""`onceward sites`, and the servers of paired sites, on loopback."""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess

import httpx
import pytest
from support import forked
from support.commands import ONCEWARD, refusal, report, run
from support.ledgers import ROLE, Ledger, new_database
from support.site import operating, saved, serving
from support.stored import everything_readable
from support.vault import moving, vault  # noqa: F401
from support.waiting import reaches, until

import onceward as ow
from onceward._bus import certificates
from onceward._bus.sites import Sites, Terms
from onceward._core.messaging.pair import Address, Invitation
from onceward._core.messaging.wire import Credential
from onceward._ledger import schema
from onceward._web.relay import tls
from onceward.client import App as RemoteApp


class Place:
    """A ledger, with a port for other sites. All share one key file, as apps in one process do."""

    def __init__(self, ledger, folder):
        self.ledger, self.folder = ledger, folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.at = f"127.0.0.1:{free.getsockname()[1]}"

    def command(self, *words):
        return "sites", *map(str, words), "--database-url", self.ledger.url

    async def invite(self, name="west", *more):
        file = self.folder / f"invitation-{len([*self.folder.glob('invitation-*')])}.json"
        routes = "--receive", "billing", "--forward", "shipping"
        await run(*self.command("invite", name, "--at", self.at, "--output", file, *routes, *more))
        return file

    def accepting(self, file, name="east"):
        routes = "--receive", "shipping", "--forward", "billing"
        return self.command("accept", name, "--at", self.at, "--invitation", file, *routes)

    async def states(self):
        return {one["name"]: one["state"] for one in await report(*self.command("list"))}

    def is_listening(self):
        with contextlib.suppress(OSError), socket.create_connection(Address.read(self.at)):
            return True

    @contextlib.asynccontextmanager
    async def serving(self, *options):
        with serving(self.ledger, *options) as server:
            await until(self.is_listening)
            yield server
        assert server.returncode == 0

    def app(self):
        return ow.App("shop", database_url=self.ledger.url)


@pytest.fixture
def east(ledger, tmp_path):
    return Place(ledger, tmp_path)


@pytest.fixture
def another(ledger, tmp_path):
    def another():
        other = Ledger(ledger.cluster, new_database(ledger.cluster), ledger.key_file)
        schema.migrate(other.owner_url, ROLE)
        return Place(other, tmp_path)

    return another


@pytest.mark.slow
async def test_a_pair_carries_what_both_have_named_until_it_is_ended(east, another, capfd):
    west, invitation = another(), await east.invite()
    assert invitation.stat().st_mode & 0o777 == 0o600
    assert (await report("producers", "list"))[0]["sends_to"] == []

    async with east.serving(), east.app() as ours, west.app() as theirs:
        done = await run(*west.accepting("-"), input=invitation.read_text())
        assert done.stdout.startswith("Paired with east.")
        ours.inbox("billing")(lambda message: [message.producer, message.key])
        theirs.inbox("shipping")(lambda message: message.payload + 1)
        async with west.serving():
            assert await theirs.ask("billing", None, key=7) == ["remote:west", "shop|7"]
            assert await ours.ask("shipping", 1) == 2
            kept = await ours.send("payroll", 1)
            await reaches(ours, await ours.send("shipping", 1, ordered=True), "delivered")
            (listed,) = await report(*east.command("list"))
            assert listed == {
                "name": "west",
                "state": "paired",
                "address": west.at,
                "at": east.at,
                "receives": ["billing"],
                "forwards": ["shipping"],
                "reason": None,
            }

            assert "ended" in (await run(*east.command("end", "west"))).stdout
            await until(lambda: not east.is_listening())
            waiting = asyncio.gather(ours.ask("shipping", 2), theirs.ask("billing", None, key=8))
            with pytest.raises(TimeoutError, match="is waiting"):
                await ours.ask("shipping", 3, timeout=1)

            await run(*west.command("end", "east"))
            await run(*west.accepting(await east.invite()))
            assert await waiting == [3, ["remote:west", "shop|8"]]
            assert (await ours.status(kept)).state == "waiting"

    with operating(west.ledger) as host:
        (standing,) = await Sites(host).all()
        both = await Sites(host).acceptance(standing)
    hidden = [json.loads(invitation.read_text())["secret"], *(one.secret.hex() for one in both)]
    shown = "".join([*capfd.readouterr(), *(everything_readable(p.ledger) for p in (east, west))])
    assert not any(secret in shown for secret in hidden) and "Traceback" not in shown
    await run("verify")


async def test_a_used_expired_replaced_or_withdrawn_invitation_is_refused(east, another):
    west, north = another(), another()
    replaced, invitation = await east.invite(), await east.invite()

    async with east.serving():
        assert "has been replaced" in await refusal(*west.accepting(replaced))
        await run(*west.accepting(invitation))
        assert "has been used" in await refusal(*west.accepting(invitation))
        assert "has been used" in await refusal(*north.accepting(invitation))
        assert [await one.states() for one in (east, west, north)] == [
            {"west": "paired"},
            {"east": "paired"},
            {"east": "refused"},
        ]
        await run(*east.command("end", "west"))

        late = await east.invite("north", "--expires-in", "0.001s")
        assert "expired at" in await refusal(*north.accepting(late))
        late.write_text(json.dumps(json.loads(late.read_text()) | {"expires": 9e9}))
        await until(east.is_listening)
        assert "east refuses the pairing. The invitation expired" in await told(north, late)

        withdrawn = await east.invite("south")
        await run(*east.command("end", "south"))
        assert "has been withdrawn" in await told(north, withdrawn)
        assert "another ledger" in await told(north, await east.invite())


async def told(place, invitation):
    """The refusal, once the inviting server has seen that invitation."""

    async def refused():
        done = await asyncio.to_thread(forked.run, place.accepting(invitation))
        return done.returncode == 1 and done.stderr

    return await until(refused)


async def test_an_acceptance_whose_answer_is_lost_is_finished_by_the_server(east, another):
    west, invitation = another(), await east.invite()
    assert "does not answer" in (await run(*west.accepting(invitation))).stdout
    assert "does not answer" in (await run(*west.accepting(invitation))).stdout
    moved = [word.replace(west.at, "elsewhere") for word in west.accepting(invitation)]
    assert f"accepted with --at {west.at}" in await refusal(*moved)
    assert await west.states() == {"east": "accepting"}

    with operating(west.ledger) as guest, operating(east.ledger) as host:
        (standing,) = await Sites(guest).all()
        (_, token), greeting = await Sites(guest).acceptance(standing)
        await host.ask(lambda _: Sites(host).admit("west", token, greeting))
        with pytest.raises(ow.Conflict, match="has been used"):
            other = greeting._replace(secret=bytes(32))
            await host.ask(lambda _: Sites(host).admit("west", token, other))

    async with east.serving(), west.serving(), east.app() as ours, west.app() as theirs:
        ours.inbox("billing")(lambda message: "billed")
        assert await theirs.ask("billing", None) == "billed"
    assert await west.states() == {"east": "paired"}


async def test_two_invitations_at_once_do_not_forward_one_destination(east):
    both_have_looked = asyncio.Barrier(2)

    class Racing(Sites):
        async def _issue(self, name, pair):
            await both_have_looked.wait()
            return await super()._issue(name, pair)

    async def invite(host, name):
        terms = Terms(name, Address.read(east.at), (), ["shipping"], "operator")
        try:
            return await Racing(host).invite(terms, 60)
        except ow.Conflict as error:
            assert "a message goes to one site only" in str(error)

    with operating(east.ledger) as host:
        made = await asyncio.gather(invite(host, "west"), invite(host, "north"))

    live = [state for state in (await east.states()).values() if state != "ended"]
    assert len(live) == len([*filter(None, made)]) < 2


async def test_a_ledger_is_not_paired_again_under_another_name(east, another):
    """Its messages would have new keys there, so one whose receipt was lost would arrive twice."""
    west, invitation = another(), await east.invite()
    async with east.serving():
        await run(*west.accepting(invitation))
        await run(*east.command("end", "west"))
        await run(*west.command("end", "east"))
        renamed = await east.invite("coast")

        assert "known here as east" in await refusal(*west.accepting(renamed, "other"))
        await until(east.is_listening)
        assert "known here as west" in await told(west, renamed)


async def test_a_site_cannot_run_a_remote_app_with_its_key(east, another, tmp_path):
    west, invitation = another(), await east.invite()
    async with east.serving() as server:
        await run(*west.accepting(invitation))
        with operating(west.ledger) as host:
            (standing,) = await Sites(host).all()
            peer, key = await Sites(host).far(standing)
        file = tmp_path / "west.json"
        saved(Credential(peer.producer, peer.ledger, peer.key_version, key), file)

        with pytest.raises(ow.Error, match="is a paired site"):
            async with RemoteApp("shop", url=server.url, credential=file):
                pass


async def test_the_port_of_sites_has_one_certificate_and_no_console(east):
    peer = Invitation.read((await east.invite()).read_bytes()).host.peer
    stranger = certificates.identity(bytes(32)).certificate
    impostor = tls.pinned(stranger)
    impostor.name = certificates.name_in(peer.certificate)

    async def status(context, path):
        async with httpx.AsyncClient(verify=context, trust_env=False) as http:
            return (await http.post(f"https://{east.at}{path}", content=b"[]")).status_code

    async with east.serving():
        paths = "/v1/pair", "/v1/messages", "/v1/claim", "/console/", "/metrics"
        found = [await status(tls.pinned(peer.certificate), path) for path in paths]
        assert found == [400, 400, 404, 404, 404]
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await status(impostor, "/v1/pair")
        with pytest.raises((httpx.ConnectError, ssl.SSLError)):
            await status(tls.pinned(stranger), "/v1/pair")


async def test_a_server_listens_elsewhere_if_it_is_told_to(east):
    own, east.at = east.at, "router.invalid"
    await east.invite()
    east.at = own

    async with east.serving("--sites-listen", own):
        assert await east.states() == {"west": "invited"}


async def test_what_cannot_be_paired_is_refused_with_its_cause(east, another, tmp_path):
    west, invitation, output = another(), await east.invite(), tmp_path / "unwritten.json"
    await run("producers", "add", "agent", "--output", str(tmp_path / "agent.json"))
    (garbled := tmp_path / "garbled.json").write_text(invitation.read_text().replace("MII", "AAA"))
    (wrapped := tmp_path / "wrapped.json").write_text(
        invitation.read_text().replace("MII", "M\nII")
    )

    def inviting(name, at, *more):
        return east.command("invite", name, "--at", at, "--output", output, *more)

    accepting = west.command("accept", "east", "--at", west.at, "--invitation", invitation)
    cases = {
        "Nothing would cross": inviting("north", "here"),
        "in circles": inviting("north", "here", "--receive", "a", "--forward", "a"),
        "shipping is forwarded to west": inviting("north", "here", "--forward", "shipping"),
        "name of a producer": inviting("agent", "here", "--receive", "a"),
        "No other site can reach": inviting("north", "0.0.0.0", "--receive", "a"),
        "must look like HOST": inviting("north", "https://here", "--receive", "a"),
        "at most 30d": inviting("north", "here", "--receive", "a", "--expires-in", "31d"),
        "with: --receive shipping --forward billing": accepting,
        "not what `onceward sites invite` writes": west.accepting(tmp_path / "agent.json"),
        "cannot be read": west.accepting(output),
        "certificate is not that of a site": west.accepting(garbled),
        "not JSON at line 5": west.accepting(wrapped),
        "paired with itself": east.accepting(invitation),
        "no site named 'agent'": east.command("end", "agent"),
    }
    for cause, words in cases.items():
        assert cause in await refusal(*words)
    assert (await east.states(), await west.states()) == ({"west": "invited"}, {})
    assert not output.exists()


@pytest.mark.slow
async def test_a_site_whose_keys_are_in_a_vault_invites_and_accepts(moving, east, another):  # noqa: F811
    west, north, second = another(), another(), east.folder / "second.json"
    west_env, north_env = west.ledger.env, north.ledger.env
    moving.switch_on()
    file = east.folder / "invitation.json"
    words = "invite", "west", "--at", east.at, "--output", file, "--receive", "billing"
    await run(*east.command(*words, "--forward", "shipping"), env=moving.env("operator"))

    with subprocess.Popen([ONCEWARD, "serve", "--port", "0"], env=moving.env("server")) as server:
        try:
            await until(east.is_listening)
            done = await run(*west.accepting(file), env=west_env)
        finally:
            server.terminate()
    assert done.stdout.startswith("Paired with east.")

    words = "invite", "east", "--at", north.at, "--output", second, "--receive", "audit"
    await run(*north.command(*words), env=north_env)
    with subprocess.Popen([ONCEWARD, "serve", "--port", "0"], env=north_env) as server:
        try:
            await until(north.is_listening)
            words = "accept", "north", "--at", east.at, "--invitation", second, "--forward", "audit"
            done = await run(*east.command(*words), env=moving.env("operator"))
        finally:
            server.terminate()
    assert done.stdout.startswith("Paired with north.")
