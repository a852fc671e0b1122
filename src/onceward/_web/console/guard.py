"""What holds for every request to the console, whoever sends it."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    def __init__(self, app: ASGIApp, protected: bool) -> None:
        self._app = app
        self._protected = protected

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                sent = MutableHeaders(scope=message)
                if "etag" in sent:  # a static file may be kept, and is asked about each time
                    sent["Cache-Control"] = "no-cache"
                for name, value in HEADERS.items():
                    sent.setdefault(name, value)
            await send(message)

        headers, app = Headers(scope=scope), self._app
        # Without TLS, any site could point a name of its own at this machine's loopback.
        if not self._protected and not _is_loopback(headers.get("host", "")):
            app = PlainTextResponse("Without TLS the console answers on loopback only.", 421)
        elif scope["method"] not in ("GET", "HEAD") and not self._is_own(headers):
            app = PlainTextResponse("The console takes forms from its own pages only.", 403)
        await app(scope, receive, with_headers)

    def _is_own(self, headers: Headers) -> bool:
        """A browser sends one of these two headers. The first survives a proxy's change of Host."""
        if site := headers.get("sec-fetch-site"):
            return site == "same-origin"
        own = f"{'https' if self._protected else 'http'}://{headers.get('host')}"
        return headers.get("origin", own) == own


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
