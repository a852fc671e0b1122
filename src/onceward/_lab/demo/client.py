"""What the two ways of booking have in common."""

from collections.abc import Awaitable, Callable

import httpx

TIMEOUT = 5.0

Book = Callable[[str], Awaitable[str]]  # says what became of an order: booked, gave_up or held


def connect(url: str) -> httpx.AsyncClient:
    # A proxy that the environment names could not reach this machine's loopback.
    return httpx.AsyncClient(base_url=url, timeout=TIMEOUT, trust_env=False)
