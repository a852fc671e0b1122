"""How many more workflows a worker takes on. The rest of a backlog stays in the ledger."""

from collections.abc import Callable, Coroutine
from typing import Any

from .._tasks import Tasks
from .ports import Code
from .workflow.run import Run

MOST_TASKS = 500
MOST_THREADS = 100  # of plain functions, each of which has one
FEWEST = 10  # that are worth a sweep


class Room:
    """`freed` is called when there is room again, and `resting` gives the runs that only wait."""

    def __init__(
        self, code: Code, freed: Callable[[], None], resting: Callable[[], list[Run]]
    ) -> None:
        self._code, self._freed, self._resting = code, freed, resting
        self._tasks, self._threads = Tasks(), Tasks()
        self.is_full = False

    def offer(self, most: int) -> tuple[list[str], int]:
        """The codes that it has room for, and for how many of them."""
        resting = self._resting() if max(len(self._tasks), len(self._threads)) > FEWEST else []
        plain = [run for run in resting if self._needs_thread(run.stream.state.name)]
        # Those that wait may wait for one that is yet to be taken on.
        threads = min(MOST_THREADS + len(plain), MOST_TASKS) - len(self._threads)
        lingering = sum(not run.waiting for run in resting) - sum(not run.waiting for run in plain)
        tasks = MOST_TASKS + lingering - len(self._tasks)
        rooms = {"": tasks}
        for name, code in list(self._code.workflows.items()):
            rooms[f"workflow:{name}"] = threads if code.needs_thread else tasks
        roomy = {code: room for code, room in rooms.items() if room >= FEWEST}
        self.is_full = len(roomy) < len(rooms)
        return list(roomy), min([most, *roomy.values()])

    def _needs_thread(self, function: str | None) -> bool:
        code = self._code.workflows.get(function or "")
        return code is not None and code.needs_thread

    def take(self, label: str, work: Coroutine[Any, Any, None]) -> None:
        pool = self._threads if self._needs_thread(label.partition("@")[0]) else self._tasks
        most = MOST_THREADS if pool is self._threads else MOST_TASKS

        def ended(_: object) -> None:
            if self.is_full and most - len(pool) == FEWEST:
                self._freed()

        pool.spawn(work).add_done_callback(ended)
