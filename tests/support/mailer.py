"""A provider that can list what it has sent."""

import contextlib
import time

import onceward as ow
from support.waiting import until


def lister(books, tool, asked, by="sent_id", fails=()):
    @tool.records(every=0.1)
    async def records(since):
        asked.append(since)
        for charge in list(books.charges):
            if charge.at >= since.timestamp():
                yield ow.Listed(getattr(charge, by), charge.receipt)
        if fails:
            raise ConnectionError("the next page did not come")


async def outcome(tool, order):
    async def ask():
        with contextlib.suppress(ow.Held):
            return await tool(order)

    return await until(ask)


class Mailer:
    """Sends a batch one item at a time. Each of `stops` ends a request after one item."""

    def __init__(self, app, *stops, lookup=True, **options):
        self.sent, self.stops, self.completions = [], list(stops), []

        @app.tool(key="batch", **options)
        async def mail(batch: str, to: list[str]) -> int:
            return self._send(to)

        async def find(batch: str, to: list[str]):
            return len(to) if self.sent == to else ow.PARTIAL if self.sent else ow.ABSENT

        self.mail = mail
        if lookup:
            mail.lookup(find)

    def _send(self, to):
        stop = self.stops.pop(0) if self.stops else None
        self.sent += to[:1] if stop else to
        if stop == "says so":
            return ow.PARTIAL
        if stop:
            raise stop
        return len(self.sent)

    async def complete(self, batch: str, to: list[str]):
        self.completions.append((ow.current().effect_id, time.monotonic()))
        return self._send([address for address in to if address not in self.sent])
