"""How many more workflows a worker takes on. The rest of a backlog stays in the ledger."""

from collections.abc import Callable, Coroutine
from typing import Any

from .._tasks import Tasks
from .ports import Code

MOST_TASKS = 500
MOST_THREADS = 100  # of plain functions, each of which has one
FEWEST = 10  # that are worth a sweep


class Room:
    """`freed` is called when there is room again, and `resting` counts runs that only wait."""

    def __init__(self, code: Code, freed: Callable[[], None], resting: Callable[[], int]) -> None:
        self._code, self._freed, self._resting = code, freed, resting
        self._tasks, self._threads = Tasks(), Tasks()
        self.is_full = False

    def offer(self, most: int) -> tuple[list[str], int]:
        """The codes that it has room for, and for how many of them."""
        threads = MOST_THREADS - len(self._threads)
        tasks = MOST_TASKS - len(self._tasks) + self._resting()
        rooms = {"": tasks}
        for name, code in list(self._code.workflows.items()):
            rooms[f"workflow:{name}"] = threads if code.needs_thread else tasks
        roomy = {code: room for code, room in rooms.items() if room >= FEWEST}
        self.is_full = len(roomy) < len(rooms)
        return list(roomy), min([most, *roomy.values()])

    def take(self, stream: str, work: Coroutine[Any, Any, None]) -> None:
        code = self._code.workflows.get(stream.split(":")[2].partition("@")[0])
        pool = self._threads if code and code.needs_thread else self._tasks
        most = MOST_THREADS if pool is self._threads else MOST_TASKS

        def ended(_: object) -> None:
            if self.is_full and most - len(pool) == FEWEST:
                self._freed()

        pool.spawn(work).add_done_callback(ended)
