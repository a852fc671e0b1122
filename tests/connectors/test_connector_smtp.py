"""The SMTP connector, with copies counted at the server."""

import asyncio
import re
import socket
import ssl
import subprocess
import sys

import pytest
from support.mail_servers import PASSWORD, USER, scripted
from support.mail_servers import shared_mailpit as shared_mailpit
from support.paths import ROOT
from support.programs import need
from support.proxy import Fault, Proxy
from support.waiting import reaches, until

import onceward as ow
from onceward.connectors.smtp import SMTP, Attachment

SENDER, A, B, C = (f"{name}@example.com" for name in ("shop", "a", "b", "c"))
NOTE = {"to": A, "subject": "Booked", "text": "Thanks."}


@pytest.fixture
def mailpit(shared_mailpit):
    shared_mailpit.http.delete("messages").raise_for_status()
    return shared_mailpit


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    cert, key = (tmp_path_factory.mktemp("tls") / name for name in ("cert", "key"))
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    command = [need("openssl"), *request.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key)
    return cert, context


def connect(app, port, scheme="smtp", host="127.0.0.1", **options):
    return SMTP(app, f"{scheme}://{host}:{port}", **{"sender": SENDER, "tls": False, **options})


def once(*faults):
    """A plan that strikes each (verb, fault) in turn."""
    left = list(faults)
    return lambda exchange: left.pop(0)[1] if left and left[0][0] == exchange.verb else None


def sent(proxy):
    return [exchange for exchange in proxy.exchanges if exchange.verb == "MESSAGE"]


@pytest.mark.parametrize("fault", [Fault.DROP_REPLY, Fault.DELAY_REPLY])
async def test_a_mail_stored_with_no_250_is_one_copy_and_unknown(app, mailpit, fault):
    """freescout 5457"""
    async with Proxy(once(("MESSAGE", fault))) as proxy:
        mail = connect(app, await proxy.smtp(mailpit.port), reply_timeout=2)
        for _ in range(2):
            with pytest.raises(ow.Held) as held:
                await mail.send("7", **NOTE)

    assert held.value.kind == "unknown"
    assert [m["MessageID"] for m in mailpit.mails()] == [f"{held.value.effect_id}@example.com"]


@pytest.mark.parametrize("fault", [Fault.DROP_REQUEST, Fault.DROP_REPLY])
async def test_a_close_in_any_phase_before_the_dot_is_retried_to_one_copy(app, mailpit, fault):
    """freescout 5457"""
    async with Proxy(once(*((verb, fault) for verb in ("EHLO", "MAIL", "RCPT", "DATA")))) as proxy:
        message_id = await connect(app, await proxy.smtp(mailpit.port)).send("7", **NOTE)

    assert sum(exchange.fault is fault for exchange in proxy.exchanges) == 4
    assert [f"<{mail['MessageID']}>" for mail in mailpit.mails()] == [message_id]


@pytest.mark.parametrize(
    "fault",
    [("DATA", Fault.DELAY_REPLY), ("QUIT", Fault.DROP_REQUEST), ("QUIT", Fault.DELAY_REPLY)],
)
async def test_silence_before_the_dot_or_a_failed_quit_is_no_doubt(
    app, mailpit, fault, monkeypatch
):
    monkeypatch.setattr("onceward.connectors._smtp_dialogue.FAREWELL", 0.5)
    async with Proxy(once(fault)) as proxy:
        await connect(app, await proxy.smtp(mailpit.port), timeout=2).send("7", **NOTE)

    assert any(exchange.fault for exchange in proxy.exchanges)
    assert len(mailpit.mails()) == 1


@pytest.mark.parametrize(
    ("fault", "sends"), [(Fault.DROP_REPLY, 1), (Fault.DELAY_REQUEST, 1), (Fault.DROP_REQUEST, 2)]
)
async def test_a_lookup_ends_the_doubt_with_one_copy(app, mailpit, fault, sends):
    async def has(message_id):
        return await asyncio.to_thread(mailpit.has, message_id)

    async with Proxy(once(("MESSAGE", fault)), lag=0.2) as proxy:
        lookup, settles_in = (has, 30) if sends == 1 else (mailpit.has, 0.5)
        port = await proxy.smtp(mailpit.port)
        options = {"lookup": lookup, "settles_in": settles_in, "keeps_message_id": True}
        mail = connect(app, port, reply_timeout=2, **options)
        message_id = await mail.send("7", **NOTE)

    assert [message_id.encode() in each.body for each in sent(proxy)] == [True] * sends
    assert len(mailpit.mails()) == 1


@pytest.mark.parametrize(
    "options", [{"lookup": lambda _: False}, {"lookup": lambda _: None, "settles_in": 0}]
)
async def test_a_lookup_that_proves_nothing_sends_nothing_again(app, mailpit, options):
    async with Proxy(once(("MESSAGE", Fault.DROP_REPLY))) as proxy:
        mail = connect(app, await proxy.smtp(mailpit.port), wait=0.7, **options)
        with pytest.raises(ow.Held):
            await mail.send("7", **NOTE)

    assert len(mailpit.mails()) == 1


async def test_one_refused_recipient_stops_the_mail_for_all_and_is_named(app, mailpit):
    mail = connect(app, mailpit.port)
    with pytest.raises(ow.Refused, match=r"Nobody got the mail.* x@example\.org \(550"):
        await mail.send("7", **NOTE, cc=["x@example.org", B])
    assert mailpit.mails() == []

    await mail.send("7", **NOTE, cc=[B])
    assert len(mailpit.mails()) == 1


async def test_mailpit_reads_every_part_as_it_was_given(app, mailpit):
    subject, name = "Grüße 👩‍👩‍👧 " * 12 + "!", "Müller, Zoë " * 9 + "!"
    file = Attachment("Übersicht für März " * 6 + '"1".pdf', bytes(range(256)), "application/pdf")
    mail = connect(app, mailpit.port, sender=f"Café <{SENDER}>")
    await mail.send(
        "7",
        to=[f"{name} <{A}>", f'"Doe, \\"J\\" <x@y>" <{B}>'],
        bcc=C,
        reply_to=B,
        subject=subject,
        text="Süß\n.\n..\nend",
        html="<b>Süß</b>",
        attachments=[file],
    )

    got = mailpit.http.get("message/latest").json()
    assert (got["Subject"], got["From"]["Name"]) == (subject, "Café")
    assert got["To"] == [{"Name": name, "Address": A}, {"Name": 'Doe, "J" <x@y>', "Address": B}]
    assert [got[field][0]["Address"] for field in ("Bcc", "ReplyTo")] == [C, B]
    assert (got["Text"].split(), got["HTML"].strip()) == (["Süß", ".", "..", "end"], "<b>Süß</b>")
    (part,) = got["Attachments"]
    assert part["FileName"] == file.filename
    assert mailpit.http.get(f"message/{got['ID']}/part/{part['PartID']}").content == file.content


async def test_4xx_is_retried_and_5xx_is_refused_in_every_phase(app, certificate):
    cert, context = certificate
    async with scripted(tls_context=context) as server:
        trust = ssl.create_default_context(cafile=cert)
        mail = connect(app, server.port, tls=trust, user=USER, password=PASSWORD)
        steps = ["GREETING", "EHLO", "STARTTLS", "AUTH", "MAIL", f"RCPT {B}", "DATA", "DOT"]
        for step in steps:
            server.script = {step: ["554 no\x1b[2J"]}
            with pytest.raises(ow.Refused, match="554") as refused:
                await mail.send(step, **NOTE, cc=B)
            assert "\x1b" not in str(refused.value)
        assert (server.connections, server.envelopes) == (len(steps), [])

        server.script = {step: ["451 later"] for step in [*steps, "QUIT"]}
        await asyncio.gather(*(mail.send(step, **NOTE, cc=B) for step in steps))

    assert not any(server.script.values())
    assert [envelope.rcpt_tos for envelope in server.envelopes] == [[A, B]] * len(steps)
    assert len({message["Message-ID"] for message in server.messages}) == len(steps)


async def test_a_reply_to_the_dot_that_cannot_be_read_is_unknown(app):
    async with scripted() as server:
        mail = connect(app, server.port)
        for key, reply in enumerate(["hello", "55", "354 more", "250 " + "x" * 9000]):
            server.script = {"DOT": [reply]}
            with pytest.raises(ow.Held):
                await mail.send(str(key), **NOTE)

    assert server.connections == 4


async def test_a_server_that_is_down_is_tried_again(app):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ow.Held, match="the connection") as held:
            await connect(app, unused.getsockname()[1], wait=0.5).send("7", **NOTE)

    assert held.value.kind == "unsent"


async def test_no_password_goes_to_a_server_that_is_not_verified(app, certificate):
    cert, context = certificate
    trust, login = ssl.create_default_context(cafile=cert), {"user": USER, "password": PASSWORD}
    async with scripted(auth_require_tls=False) as bare, scripted(tls_context=context) as secure:
        for name, (why, port, options) in {
            "bare": ("STARTTLS", bare.port, {"tls": True}),
            "stranger": ("certificate", secure.port, {"tls": True}),
            "misnamed": ("certificate", secure.port, {"tls": trust, "host": "localhost"}),
        }.items():
            with pytest.raises(ow.Refused, match=why):
                await connect(app, port, name=name, **options, **login).send("7", **NOTE)

    assert bare.logins == secure.logins == bare.envelopes == secure.envelopes == []


async def test_a_login_over_implicit_tls_leaves_no_password_behind(app, ledger, certificate):
    cert, context = certificate
    trust = ssl.create_default_context(cafile=cert)
    options = {"auth_require_tls": False, "auth_exclude_mechanism": ["PLAIN"]}
    async with scripted(context, **options) as server:
        mail = connect(app, server.port, "smtps", tls=trust, user=USER, password=PASSWORD)
        server.script = {"AUTH": [f"535 {PASSWORD} is wrong".encode()]}
        with pytest.raises(ow.Refused, match="535") as refused:
            await mail.send("7", **NOTE)
        await mail.send("7", **NOTE)

    assert (server.logins, len(server.envelopes)) == (["LOGIN"], 1)
    stored = b"".join(bytes(row[0]) for row in ledger.sql("SELECT payload FROM onceward.log"))
    assert b"said 535" in stored
    assert b"same-4711" not in stored + str(refused.value).encode()


async def test_addresses_beyond_ascii_need_smtputf8_only_for_their_local_part(app):
    async with scripted() as old, scripted(enable_SMTPUTF8=True) as new:
        mail, note = connect(app, old.port), {"subject": "", "text": ""}
        old.script = {"EHLO": ["502 what"]}
        await mail.send("7", to="a@Straße.example", **note)
        with pytest.raises(ow.Refused, match="SMTPUTF8"):
            await mail.send("8", to=A, bcc="zoë@example.com", **note)
        await connect(app, new.port, name="new").send("8", to="Zoë <zoë@example.com>", **note)

    assert [envelope.rcpt_tos for envelope in old.envelopes] == [["a@xn--strae-oqa.example"]]
    assert [(e.rcpt_tos, e.smtp_utf8) for e in new.envelopes] == [(["zoë@example.com"], True)]


async def test_no_field_adds_a_header_a_recipient_or_a_command(app):
    bad = [{"to": []}, {"to": [f"{n}@example.com" for n in range(101)]}, {"subject": "x" * 999}]
    for end in ("\r\n", "\n", "\r", "\x00", "\x85", "\u2028"):
        more = f"{end}Bcc: {C}"
        bad += [{field: A + more} for field in ("to", "cc", "bcc", "reply_to", "subject")]
        bad += [{"to": f'"x{more}" <{A}>'}, {"attachments": [Attachment(f"x{more}", b"")]}]
        bad += [{"attachments": [Attachment("x", b"", f"text/plain{more}")]}]
    word = f"=?utf-8?q?x=0D=0ABcc:_{C.replace('@', '=40')}?="
    for address in (f"{A}, {B}", f"{A}, B <{B}>", f"{A}> NOTIFY=NEVER", "a", "a@", "a@b c"):
        bad.append({"to": address})
    bad += [{"to": "=?utf-8?q?c?=@example.com"}, {"attachments": [Attachment(word, b"")]}]
    async with scripted() as server:
        mail = connect(app, server.port)
        for fields in bad:
            with pytest.raises(ow.Refused, match="Nothing was sent"):
                await mail.send("7", **NOTE | fields)
        assert server.connections == 0

        text = f"a\r\n.\r\nMAIL FROM:<{C}>\n.\nb\r.\rc"
        await mail.send("7", to=[f"{word} <{A}>", A], bcc=[B, A], subject=word, text=text)

    ((envelope,), (message,)) = server.envelopes, server.messages
    assert envelope.rcpt_tos == [A, B]
    assert B.encode() not in envelope.content
    assert (message["Bcc"], message["Subject"]) == (None, word)
    assert message.get_content().splitlines() == text.splitlines()
    assert not re.search(rb"\r(?!\n)|(?<!\r)\n", envelope.original_content)


async def test_a_staged_mail_is_checked_at_once_and_an_abort_sends_none(app):
    async with scripted() as server:
        mail, went_on = connect(app, server.port), []

        @app.workflow(key="to")
        async def book(to: str):
            await mail.send.on_commit(to, **NOTE | {"to": to})
            went_on.append(to)
            raise RuntimeError("no table")

        for to in ("nobody", A):
            with pytest.raises(ow.Aborted):
                await book(to)

    assert (went_on, server.connections) == ([A], 0)


async def test_a_mail_that_waited_for_approval_is_written_from_the_ledger(ledger):
    file = Attachment("a.bin", bytes(range(256)))
    async with scripted() as server:
        async with ow.App("shop") as first:
            mail = connect(first, server.port, approval=True, wait=0)
            with pytest.raises(ow.Held) as held:
                await mail.send("7", **NOTE, bcc=[B], attachments=[file])
        connect(second := ow.App("shop"), server.port, approval=True)
        async with second:
            await second.approve(held.value.effect_id, by="test")
            (message,) = await until(lambda: server.messages)

    assert server.envelopes[0].rcpt_tos == [A, B]
    assert [part.get_content() for part in message.iter_attachments()] == [file.content]


async def test_an_externally_mediated_workflow_must_stage_its_mail(app, mailpit):
    mail = connect(app, mailpit.port)
    with pytest.raises(ow.Unsafe, match="outsiders would see it"):
        async with app.begin("chat", require=["externally-mediated"]):
            await mail.send("7", **NOTE)

    assert mailpit.mails() == []


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("smtp://u:hunter2@localhost", {"tls": False}),
        ("smtps://localhost", {"tls": False}),
        ("smtp://u:hunter2@localhost:port", {}),
        ("http://u:hunter2@localhost:1", {}),
        ("smtp://localhost", {"password": "hunter2"}),
        ("smtp://localhost", {"tls": None}),
        ("smtp://localhost", {"settles_in": 5}),
        ("smtp://localhost", {"sender": f"{A}\r\nRCPT TO:<{B}>"}),
        (None, {}),
    ],
)
def test_a_bad_declaration_is_refused_without_its_password(url, options):
    with pytest.raises(ow.Invalid) as invalid:
        SMTP(ow.App("shop", embedded=True), url, **{"sender": SENDER, **options})

    assert "hunter2" not in str(invalid.value)


async def test_the_how_to_mails_on_its_first_run_only(ledger, certificate):
    page = (ROOT / "docs/howto/smtp.md").read_text()
    code, (cert, context) = re.search(r"```python\n(.*?)```", page, re.S)[1], certificate
    async with scripted(tls_context=context) as server:
        url = f"smtp://{USER}:s%C3%A9same-4711@127.0.0.1:{server.port}"
        env = ledger.env | {"SMTP_URL": url, "SSL_CERT_FILE": str(cert)}
        for _ in range(2):
            process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, env=env)
            assert await process.wait() == 0

    (message,) = server.messages
    assert [file.get_filename() for file in message.iter_attachments()] == ["receipt.csv"]


async def test_the_reply_to_the_dot_is_awaited_beyond_the_timeout(app):
    async with scripted() as server:
        server.script = {"SCAN": [1.5]}
        await connect(app, server.port, timeout=1).send("7", **NOTE)

    assert len(server.envelopes) == 1


@pytest.mark.parametrize("replaces_ids", [True, False])
async def test_absence_is_proof_only_where_the_lookup_finds_our_other_mails(
    app, mailpit, replaces_ids
):
    asked = []

    def has(message_id):
        asked.append(message_id)
        return not replaces_ids and mailpit.has(message_id)

    fault = Fault.DROP_REPLY if replaces_ids else Fault.DROP_REQUEST
    async with Proxy(once(("MESSAGE", fault))) as proxy:
        mail = connect(app, await proxy.smtp(mailpit.port), lookup=has, settles_in=0, wait=0.5)
        with pytest.raises(ow.Held) as held:
            await mail.send("7", **NOTE)
        other = await mail.send("8", **NOTE)
        if replaces_ids:
            await until(lambda: asked.count(other) > 1)
        await reaches(app, held.value.effect_id, "held" if replaces_ids else "committed")

    assert len(mailpit.mails()) == 2


async def test_a_login_that_is_turned_away_aborts_no_workflow(app, certificate):
    cert, context = certificate
    async with scripted(tls_context=context) as server:
        trust = ssl.create_default_context(cafile=cert)
        mail = connect(app, server.port, tls=trust, user=USER, password=PASSWORD)
        server.script = {"AUTH": ["535 expired"], "MAIL": ["530 log in first"]}

        @app.workflow
        async def book():
            await mail.send("7", **NOTE)

        await book()

    assert (server.connections, len(server.envelopes)) == (3, 1)
