"""A provider on loopback, which fails as planned and keeps its own records.

POST /reserve/ORDER   ignores the request's id, but files the reservation under it
GET  /reserve/ID      finds that reservation
POST /release/ORDER   cancels one reservation, and is safe to repeat
POST /charge/ORDER    deduplicates on the request's id
POST /email/ORDER     a black box, as is /refund
POST /ship/ORDER      files a parcel as /reserve does, and GET /ship/ID finds it
"""

import contextlib
import json
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from .faults import BUSY, LATE_COMMIT, LOST_REPLY, LOST_REQUEST, Fate

LATE_BY = 0.7

Reply = tuple[int, dict[str, Any]] | None  # None drops the connection


@dataclass
class Entry:
    """Something that happened in the world."""

    number: int
    action: str
    order: str
    request_id: str | None
    standing: bool = True


class Provider:
    def __init__(self, plan: Mapping[str, Fate]) -> None:
        self.struck: Counter[str] = Counter()
        self.stalled: set[str] = set()
        self.unstall = threading.Event()
        self._plan = plan
        self._entries: list[Entry] = []
        self._requests: Counter[tuple[str, str]] = Counter()
        self._late: list[tuple[float, str, str, str | None, int]] = []
        self._lock = threading.Lock()

    def records(self) -> list[Entry]:
        """The final records: whatever is still on its way has landed."""
        with self._lock:
            self._land(float("inf"))
            return list(self._entries)

    def find(self, request_id: str, action: str = "reserve") -> Reply:
        with self._lock:
            self._land(time.monotonic())
            entry = self._filed(action, request_id)
        return (200, {"number": entry.number}) if entry else (404, {})

    def post(self, action: str, order: str, request_id: str | None, number: int) -> Reply:
        fate = self._plan.get(order, Fate())
        with self._lock:
            self._land(time.monotonic())
            earlier = self._requests[action, order]
            self._requests[action, order] += 1
            fault = next(iter(fate.faults.get(action, [])[earlier:]), None)
            if fault:
                self.struck[fault] += 1
            if fault == LOST_REQUEST:
                return None
            if fault == BUSY:
                return 429, {}
            if fault == LATE_COMMIT:
                self._late.append((time.monotonic() + LATE_BY, action, order, request_id, number))
                return 504, {}
            reply = self._act(action, order, request_id, number)
        if fate.stalls and action == "charge" and not self.unstall.is_set():
            self.stalled.add(order)
            self.unstall.wait()
            return None
        return None if fault == LOST_REPLY else reply

    def _land(self, now: float) -> None:
        """Runs before anything is read, so a busy machine cannot make a late commit later."""
        while self._late and self._late[0][0] <= now:
            self._act(*self._late.pop(0)[1:])

    def _act(self, action: str, order: str, request_id: str | None, number: int) -> Reply:
        if action == "release":
            for reservation in self._entries:
                if (reservation.order, reservation.number) == (order, number):
                    reservation.standing = False
            return 200, {}
        if action == "charge" and self._plan.get(order, Fate()).declined:
            return 402, {}
        entry = self._filed(action, request_id) if action == "charge" and request_id else None
        if entry is None:
            entry = Entry(len(self._entries) + 1, action, order, request_id)
            self._entries.append(entry)
        return 200, {"number": entry.number}

    def _filed(self, action: str, request_id: str) -> Entry | None:
        found = (e for e in self._entries if (e.action, e.request_id) == (action, request_id))
        return next(found, None)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128
    provider: Provider


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # Its caller may have been killed.
            super().handle()

    def do_GET(self) -> None:
        _, action, request_id = self.path.split("/")
        self._answer(self.server.provider.find(request_id, action))

    def do_POST(self) -> None:
        _, action, order = self.path.split("/")
        request_id, number = self.headers["Idempotency-Key"], int(self.headers["Reservation"] or 0)
        self._answer(self.server.provider.post(action, order, request_id, number))

    def _answer(self, reply: Reply) -> None:
        if reply:
            body = json.dumps(reply[1]).encode()
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The records are the log."""


@contextlib.contextmanager
def serving(provider: Provider) -> Iterator[str]:
    """The provider's URL, for as long as it is served."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.provider = provider
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            provider.unstall.set()
            server.shutdown()
