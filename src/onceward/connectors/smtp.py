"""Mail over SMTP, which is sent again only if it is known not to have been accepted."""

import asyncio
import contextvars
import functools
import inspect
import re
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote, urlsplit

from .. import ABSENT, App, Invalid, Refused, Tool, current
from .._app.declare.signature import is_async
from .._app.declare.tool_types import Duration
from .._app.execute.calling import Do, Script, play, play_async
from .._core.effect.contract import seconds
from ._mail import Addresses, Attachment, Mail, Mailbox
from ._smtp_dialogue import FAREWELL, Dialogue, Server

__all__ = ["SMTP", "Attachment"]

_PORTS = {"smtp": 587, "smtps": 465}
_AT_ONCE = 32


class SMTP:
    """Declares the tool `send`, which is async unless `blocking`.

    `url` is `smtp://host:587` for STARTTLS, or `smtps://host:465`. `tls` can be a context of your
    own, or False for plain text. `lookup` takes a Message-ID, and says whether the server accepted
    that mail. Its False is proof only with `settles_in`, within `retained_for`, and once it has
    found another mail of ours: some servers replace the Message-ID. `keeps_message_id` promises
    that this one does not.
    """

    send: Tool[..., Any]

    def __init__(
        self,
        app: App,
        url: str,
        *,
        sender: str,
        name: str = "smtp",
        user: str | None = None,
        password: str | None = None,
        tls: bool | ssl.SSLContext = True,
        timeout: Duration = 30,
        reply_timeout: Duration = 600,
        wait: Duration = 60,
        lookup: Callable[[str], bool | Awaitable[bool]] | None = None,
        settles_in: Duration | None = None,
        retained_for: Duration | None = None,
        keeps_message_id: bool = False,
        approval: bool | Callable[..., bool] = False,
        blocking: bool = False,
    ) -> None:
        server = _server(url, user, password, tls, timeout, reply_timeout)
        author = Mailbox.read("sender", sender)
        self._domain = author.address.rpartition("@")[2]
        if not callable(lookup) and (lookup, settles_in, retained_for) != (None, None, None):
            raise Invalid("lookup must be a function, and settles_in and retained_for need one.")
        is_open = settles_in is not None and not keeps_message_id
        self._samples = _Samples(seconds("settles_in", settles_in or 0)) if is_open else None
        # Not the loop's own pool, which a slow server would take from the rest of the program.
        threads = ThreadPoolExecutor(_AT_ONCE, "onceward-smtp")

        def prepare(
            key: str,
            *,
            to: Addresses = None,
            subject: str,
            text: str,
            html: str | None = None,
            cc: Addresses = None,
            bcc: Addresses = None,
            reply_to: Addresses = None,
            attachments: Sequence[Attachment] = (),
        ) -> Mail:
            try:
                return Mail(author, to, subject, text, html, cc, bcc, reply_to, attachments)
            except Invalid as error:
                raise Refused(f"{error} Nothing was sent.") from None

        def deliver(dialogue: Dialogue, *key: str, **fields: Any) -> str:
            dialogue.deliver(prepare(*key, **fields), message_id := self._message_id())
            if self._samples:
                self._samples.add(message_id)
            return message_id

        def plain(*key: str, **fields: Any) -> str:
            return deliver(Dialogue(server), *key, **fields)

        async def asynchronous(*key: str, **fields: Any) -> str:
            # Its time runs from here, so a wait for a thread cannot end as an unknown outcome.
            work = functools.partial(deliver, Dialogue(server), *key, **fields)
            return await asyncio.wrap_future(threads.submit(contextvars.copy_context().run, work))

        send: Any = plain if blocking else asynchronous
        send.__name__ = send.__qualname__ = re.sub(r"\W", "_", f"{name}_send")
        send.__doc__ = 'Sends an email once, and gives its Message-ID. `key` names it: "receipt-7".'
        send.__signature__ = inspect.signature(prepare).replace(return_annotation=str)
        send.__annotations__ = prepare.__annotations__ | {"return": str}
        self.send = app.tool(
            send,
            name=f"{name}.send",
            key="key",
            visible=True,
            # The dialogue ends itself first, since only it knows whether the dot went out.
            timeout=server.timeout + server.reply_timeout + FAREWELL + 5,
            wait=wait,
            settles_in=settles_in,
            approval=approval,
        )
        # So a staged mail that cannot be written fails now, and not after the rest has gone out.
        self.send.quote(lambda **fields: prepare(**fields).recipients)
        if lookup:
            self.send.lookup(retained_for=retained_for)(self._finder(lookup))

    def _message_id(self) -> str:
        return f"<{current().effect_id}@{self._domain}>"

    def _finder(self, lookup: Callable[[str], Any]) -> Callable[[], Any]:
        def has(message_id: str) -> Script[bool]:
            found = yield Do(lambda: lookup(message_id))
            if not isinstance(found, bool):
                raise Invalid(f"lookup must give True or False, not a {type(found).__name__}.")
            return found

        def find() -> Script[Any]:
            if (yield from has(message_id := self._message_id())):
                return message_id
            if self._samples is None:
                return ABSENT
            for accepted in self._samples.ids():
                if (yield from has(accepted)):
                    return ABSENT
            raise LookupError(
                "the lookup has found neither this mail nor one that is known to be accepted, so "
                "the server may replace Message-IDs. If it does not, give keeps_message_id=True"
            )

        async def asynchronous() -> Any:
            return await play_async(find())

        return asynchronous if is_async(lookup) else lambda: play(find())


class _Samples:
    """The Message-IDs of two accepted mails, of which the first has had its time to show."""

    def __init__(self, settles_in: float) -> None:
        self._settles_in = settles_in
        self._taken: deque[tuple[float, str]] = deque(maxlen=2)

    def add(self, message_id: str) -> None:
        now = time.monotonic()
        if not self._taken or now - self._taken[-1][0] >= self._settles_in:
            self._taken.append((now, message_id))

    def ids(self) -> list[str]:
        return [message_id for _, message_id in self._taken.copy()]


def _limit(name: str, given: Duration) -> float:
    if not 0 < (limit := seconds(name, given)) <= 86400:
        raise Invalid(f"{name} must be more than zero, and at most a day.")
    return limit


def _server(
    url: str,
    user: str | None,
    password: str | None,
    tls: bool | ssl.SSLContext,
    timeout: Duration,
    reply_timeout: Duration,
) -> Server:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
        usable = host.encode("idna") and parts.scheme in _PORTS and parts.path in ("", "/")
    except (ValueError, KeyError, AttributeError, TypeError):
        usable = False
    if not usable or parts.query or parts.fragment:
        # The URL is not quoted, as it may hold a password.
        raise Invalid("Give the mail server as smtp://HOST:PORT or smtps://HOST:PORT.")
    user = user or unquote(parts.username or "")
    password = password or unquote(parts.password or "")
    implicit = parts.scheme == "smtps"
    if not (isinstance(user, str) and isinstance(password, str)) or bool(user) != bool(password):
        raise Invalid("Give both user and password as text, or neither.")
    if not isinstance(tls, bool | ssl.SSLContext):
        raise Invalid("tls must be True, False or an ssl.SSLContext.")
    if tls is False and (password or implicit):
        raise Invalid("tls=False goes with neither smtps:// nor a password.")
    limits = _limit("timeout", timeout), _limit("reply_timeout", reply_timeout)
    context = ssl.create_default_context() if tls is True else tls or None
    return Server(host, port, context, implicit, (user, password) if user else None, *limits)
