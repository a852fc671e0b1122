"""One SMTP dialogue, and what a failure in each of its phases proves."""

import contextlib
import re
import smtplib
import socket
import ssl
import time
from base64 import b64encode
from dataclasses import dataclass, field

from .._core.errors import NotSent, OwnPause, Refused
from .._core.records.identity import shorten
from ..kit._sessions import _cut_off_after
from ._mail import Mail
from ._setup_faults import not_carried_out

FAREWELL = 2.0  # the longest wait for the reply to QUIT, which changes nothing
_AFTER_4XX = 1.0
_NO_ACCESS = (530, 534, 535, 538)  # RFC 4954's replies about authentication


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    tls: ssl.SSLContext | None
    implicit_tls: bool
    login: tuple[str, str] | None = field(repr=False)
    timeout: float
    reply_timeout: float  # for the reply to the final dot


class Dialogue:
    """smtplib only carries the lines: its `sendmail` hides the phase, and skips recipients."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._deadline = time.monotonic() + server.timeout
        self._phase = "the connection"
        self._smtp = smtplib.SMTP(local_hostname="unused")  # with none, it would ask the DNS
        self._smtp.command_encoding = "utf-8"

    def deliver(self, mail: Mail, message_id: str) -> None:
        """Returns if the mail was accepted. Any error but `Refused` and `NotSent` is unknown."""
        with contextlib.ExitStack() as stack:
            try:
                sock = socket.create_connection(
                    (self._server.host, self._server.port), self._time_left()
                )
                stack.callback(self._smtp.close)
                self._smtp.sock = sock
                self._own = sock.getsockname()[0].partition("%")[0]
                stack.callback(self._quit)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._within(self._time_left()):
                    self._greet()
                    self._offer(mail, mail.written(message_id))
                self._time_left()
            except ssl.SSLCertVerificationError as error:
                why = f"The server's certificate is not trusted: {error.verify_message}"
                raise not_carried_out(f"{why.removesuffix('.')}. Nothing was sent.") from None
            except OSError as error:  # smtplib's errors too
                self._smtp.close()
                late = time.monotonic() >= self._deadline
                why = "it timed out" if late else _text(str(error))
                raise NotSent(f"SMTP broke off at {self._phase}: {why}") from None
            self._finish()

    def _greet(self) -> None:
        """The server has seen nothing of the mail yet, so what it refuses is the set-up."""
        try:
            self._open_session()
        except Refused as refusal:
            raise not_carried_out(refusal.reason) from None

    def _open_session(self) -> None:
        server = self._server
        if server.implicit_tls:
            self._secure()
        self._phase = "the greeting"
        self._expect(self._smtp.getreply())
        self._hello()
        if server.tls and not server.implicit_tls:
            self._require("STARTTLS", "so the mail would travel as plain text")
            self._ask("STARTTLS")
            self._secure()
            self._hello()
        if server.login:
            self._log_in(*server.login)

    def _secure(self) -> None:
        smtp, self._phase = self._smtp, "TLS"
        if smtp.file:
            smtp.file.close()  # what it has read ahead came as plain text, perhaps from anyone
            smtp.file = None
        if smtp.sock and self._server.tls:
            smtp.sock = self._server.tls.wrap_socket(smtp.sock, server_hostname=self._server.host)

    def _hello(self) -> None:
        own, self._phase = self._own, "EHLO"
        name = f"[IPv6:{own}]" if ":" in own else f"[{own}]"
        reply = self._smtp.ehlo(name)
        self._expect(self._smtp.helo(name) if reply[0] in (500, 502) else reply)

    def _log_in(self, user: str, password: str) -> None:
        ways = self._smtp.esmtp_features.get("auth", "").upper().split()
        if "PLAIN" in ways:
            lines = ["AUTH PLAIN", _base64(f"\0{user}\0{password}")]
        elif "LOGIN" in ways:
            lines = ["AUTH LOGIN", _base64(user), _base64(password)]
        else:
            raise Refused("The server offers neither AUTH PLAIN nor LOGIN. Nothing was sent.")
        self._phase = "AUTH"
        for left, line in zip(reversed(range(len(lines))), lines, strict=True):
            # The code alone, since a server may quote what it was given.
            self._expect((self._smtp.docmd(line)[0], b""), 334 if left else 235)

    def _offer(self, mail: Mail, content: bytes) -> None:
        """Everything but the final dot, without which a server keeps nothing."""
        options = f" SIZE={len(content)}" * self._smtp.has_extn("size")
        if mail.needs_utf8:
            self._require("SMTPUTF8", "which an address that is not ASCII needs")
            options += " SMTPUTF8" + " BODY=8BITMIME" * self._smtp.has_extn("8bitmime")
        self._ask("MAIL", f"FROM:<{mail.sender}>{options}")
        self._name(mail.recipients)
        self._ask("DATA", wanted=354)
        self._phase = "the content"
        self._smtp.send(re.sub(rb"(?m)^\.", b"..", content))

    def _name(self, recipients: list[str]) -> None:
        """All or none, so that the mail has one outcome, and a repeat reaches nobody twice."""
        self._phase, declined = "RCPT", {}
        for address in recipients:
            code, words = self._smtp.docmd("RCPT", f"TO:<{address}>")
            if code // 100 != 2:
                declined[address] = code, words
            if code == 421:  # the server is closing
                break
        if declined:
            permanent = {to: reply for to, reply in declined.items() if reply[0] // 100 == 5}
            named = "; ".join(f"{to} ({_said(r)})" for to, r in (permanent or declined).items())
            code = next(iter((permanent or declined).values()))[0]
            raise _failure(code, f"Nobody got the mail. The server declined {named}")

    def _finish(self) -> None:
        self._phase = "the final dot"
        try:
            with self._within(self._server.reply_timeout):
                self._smtp.send(b".\r\n")
                reply = self._smtp.getreply()
        except OSError:  # also the 500 that smtplib makes up for a line that is too long
            self._smtp.close()
            raise ConnectionError(
                "The whole mail was sent, and the server did not say whether it took it"
            ) from None
        if reply[0] // 100 not in (2, 4, 5):
            raise ConnectionError(f"The whole mail was sent, and the reply was {_said(reply)}")
        self._expect(reply)

    def _quit(self) -> None:
        with contextlib.suppress(OSError), self._within(FAREWELL):
            self._smtp.docmd("QUIT")

    def _ask(self, verb: str, argument: str = "", wanted: int | None = None) -> None:
        self._phase = verb
        self._expect(self._smtp.docmd(verb, argument), wanted)

    def _expect(self, reply: tuple[int, bytes], wanted: int | None = None) -> None:
        if not (reply[0] == wanted if wanted else reply[0] // 100 == 2):
            why = f"Nobody got the mail. At {self._phase} the server said {_said(reply)}"
            raise _failure(reply[0], why)

    def _require(self, extension: str, why: str) -> None:
        if not self._smtp.has_extn(extension):
            raise Refused(f"The server does not offer {extension}, {why}. Nothing was sent.")

    def _time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _within(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """A socket's timeout starts anew with every byte, so a slow server could outlast it."""
        if not (sock := self._smtp.sock):
            raise ConnectionError("the connection is closed")
        sock.settimeout(seconds)
        return _cut_off_after(seconds, sock)


def _failure(code: int, why: str) -> Exception:
    if code in _NO_ACCESS:
        return not_carried_out(why)
    return Refused(why) if code // 100 == 5 else OwnPause(why, retry_after=_AFTER_4XX)


def _said(reply: tuple[int, bytes]) -> str:
    code, words = reply
    return _text(f"{code} {words.decode(errors='replace')}") if code > 0 else "no SMTP reply"


def _text(words: str) -> str:
    return shorten("".join(c if c.isprintable() else " " for c in words[:300]).strip(), 200)


def _base64(text: str) -> str:
    return b64encode(text.encode()).decode()
