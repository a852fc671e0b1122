"""Writes a mail so that no field can become a header, a recipient or a command."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from email.header import Header
from email.message import EmailMessage, MIMEPart
from email.policy import SMTP
from email.utils import formatdate
from typing import NamedTuple, TypeAlias

import httpx

from .._core.errors import Invalid
from .._core.records.identity import shorten

Addresses: TypeAlias = str | Sequence[str] | None

MOST_RECIPIENTS = 100  # all that RFC 5321 obliges a server to take
LONGEST_FIELD = 998

_POLICY = SMTP.clone(cte_type="7bit")
_NAMED = re.compile(r'(?:"((?:[^"\\]|\\.)*)" *|([^"<>@]*))<([^<>]*)>')
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~\-\u00a1-\U0010ffff]+"
_LOCAL = re.compile(rf"{_ATOM}(\.{_ATOM})*")
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(\.{_LABEL})*")
# These two types cannot be sent as base64.
_TYPE = re.compile(r"(?!multipart/|message/)[\w.+-]{1,127}/[\w.+-]{1,127}", re.ASCII)


@dataclass(frozen=True)
class Attachment:
    """A file in a mail. It is stored in the ledger with the other arguments."""

    filename: str
    content: bytes
    content_type: str = "application/octet-stream"


class Mailbox(NamedTuple):
    name: str
    address: str

    @classmethod
    def read(cls, field: str, given: object) -> "Mailbox":
        address, name = _line(field, given).strip(), ""
        if named := _NAMED.fullmatch(address):
            name = re.sub(r"\\(.)", r"\1", named[1] or "") or (named[2] or "").strip()
            address = named[3]
        local, _, domain = address.rpartition("@")
        try:
            # It follows IDNA 2008. The standard library would send ß to a domain with ss.
            domain = httpx.URL(scheme="smtp", host=domain).raw_host.decode().lower()
        except httpx.InvalidURL:
            domain = ""
        address = f"{local}@{domain}"
        usable = _LOCAL.fullmatch(local) and local.isprintable() and _DOMAIN.fullmatch(domain)
        # Some servers decode an encoded word even in an address, which changes who gets the mail.
        if not usable or "=?" in local or len(address.encode()) > 254:
            raise Invalid(
                f"{field} must be one address, as a@example.com or Name <a@example.com>, "
                f"not {shorten(repr(given), 80)}. Give several as a list."
            )
        return cls(name, address)

    def __str__(self) -> str:
        if not self.name:
            return self.address
        if _is_literal(self.name):
            escaped = re.sub(r'["\\]', r"\\\g<0>", self.name)
            return f'"{escaped}" <{self.address}>'
        return f"{_encoded(self.name)}\r\n <{self.address}>"


class Mail:
    """Raises `Invalid`, with the name of the field."""

    def __init__(
        self,
        sender: Mailbox,
        to: Addresses,
        subject: str,
        text: str,
        html: str | None,
        cc: Addresses,
        bcc: Addresses,
        reply_to: Addresses,
        attachments: Sequence[Attachment],
    ) -> None:
        self.sender = sender.address
        shown = {"From": [sender], "To": _boxes("to", to), "Cc": _boxes("cc", cc)}
        everyone = [*shown["To"], *shown["Cc"], *_boxes("bcc", bcc)]
        self.recipients = list(dict.fromkeys(box.address for box in everyone))
        if not 0 < len(self.recipients) <= MOST_RECIPIENTS:
            raise Invalid(
                f"A mail needs 1 to {MOST_RECIPIENTS} recipients, not {len(self.recipients)}."
            )
        shown["Reply-To"] = _boxes("reply_to", reply_to)
        # Not left to EmailMessage, which decodes the encoded words in a value, line breaks and
        # all, and can drop the quotes of a name as it folds.
        self._headers = {
            header: ",\r\n ".join(map(str, boxes)) for header, boxes in shown.items() if boxes
        }
        subject = _line("subject", subject)
        self._headers["Subject"] = subject if _is_literal(subject) else _encoded(subject)
        self.needs_utf8 = not "".join([*self._headers.values(), *self.recipients]).isascii()
        self._body = _body(text, html, attachments)

    def written(self, message_id: str) -> bytes:
        """Every line of it ends in CRLF, and no other CR or LF is in it."""
        headers = {"Date": formatdate(usegmt=True), "Message-ID": message_id, **self._headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return head.encode() + self._body


def _boxes(field: str, given: Addresses) -> list[Mailbox]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if len(listed) > MOST_RECIPIENTS:
        raise Invalid(f"{field} can have {MOST_RECIPIENTS} addresses, not {len(listed):,}.")
    return [Mailbox.read(field, each) for each in listed]


def _line(field: str, given: object, longest: int = LONGEST_FIELD) -> str:
    if not isinstance(given, str) or len(given) > longest:
        raise Invalid(f"{field} must be text of at most {longest} characters.")
    if any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in given):
        raise Invalid(f"{field} must have no line break or control character.")
    return given


def _is_literal(text: str) -> bool:
    return text.isascii() and "=?" not in text and len(text) <= 200 and text == text.strip()


def _encoded(text: str) -> str:
    return Header(text, "utf-8", maxlinelen=66).encode(linesep="\r\n")


def _body(text: str, html: str | None, attachments: Sequence[Attachment]) -> bytes:
    if not (isinstance(text, str) and isinstance(html, str | None)):
        raise Invalid("text and html must be text.")
    if not isinstance(attachments, list | tuple):
        raise Invalid("attachments must be a list.")
    body: MIMEPart = EmailMessage(_POLICY)
    body.set_content(text, cte="quoted-printable")
    if html is not None:
        body.add_alternative(html, subtype="html", cte="quoted-printable")
    for file in attachments:
        if not (isinstance(file, Attachment) and isinstance(file.content, bytes)):
            raise Invalid("Each of attachments must be an Attachment whose content is bytes.")
        if not _line("filename", file.filename, 255).strip() or "=?" in file.filename:
            raise Invalid("filename must not be empty, nor hold '=?'.")
        if not _TYPE.fullmatch(kind := _line("content_type", file.content_type).lower()):
            raise Invalid(
                "content_type must be like application/pdf, and neither multipart nor message."
            )
        main, sub = kind.split("/")
        body.add_attachment(file.content, maintype=main, subtype=sub, filename=file.filename)
    return body.as_bytes()
