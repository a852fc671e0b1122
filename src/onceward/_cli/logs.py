"""How the commands log. A program that has set up logging itself keeps its own."""

import logging
from collections.abc import Callable

from . import terminal


def to_stderr(
    others: int = logging.WARNING, edit: Callable[[logging.LogRecord], bool] | None = None
) -> None:
    """For a command that keeps running. `others` is the level of loggers that are not ours."""
    if logging.getLogger().handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    if edit:
        handler.addFilter(edit)
    logging.basicConfig(level=others, handlers=[handler])
    # At INFO, httpx would log every request with its URL, where a secret could stand.
    for name, level in {"onceward": logging.INFO, "httpx": logging.WARNING}.items():
        if not logging.getLogger(name).level:
            logging.getLogger(name).setLevel(level)


def nowhere(logger: str | None = None) -> None:
    """For a command that reports for itself what would be logged."""
    logging.getLogger(logger).addHandler(logging.NullHandler())


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return terminal.inert(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """A traceback keeps its lines."""
        return "\n".join(map(terminal.inert, super().format(record).split("\n")))
