"""An app around an agent's process. It saves the state at each result that the model has heard."""

from typing import Any

from .clients import Brief, Client, Silent
from .model import Call, Reply
from .plan import Task


def main(brief: Brief) -> None:
    from . import agent  # which needs an extra

    agent.main(brief)


class Adapter(Client):
    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._task: Task | None = None
        self._state: dict[str, Any] = {"history": [], "prompt": None}
        self._first = self._state  # at the start of the task
        self._heard = self._state  # before the latest call
        self._paused: tuple[Call, dict[str, Any]] | None = None

    async def connect(self) -> None:
        await self.start(main)
        self._state, self._paused = self._heard, None

    async def begin(self, task: Task) -> None:
        """A task that is run again keeps its conversation, and forgets its last run."""
        if task is not self._task:
            if self._task:
                await self.ask(None)
            self._task, self._first = task, self._state | {"prompt": f"Do task {task.name}."}
        self._heard = self._first
        await self.cancel()

    async def ask(self, call: Call | None) -> Reply:
        """The model's retry of a call that is held resumes the paused run."""
        self._heard, paused, self._paused = self._state, self._paused, None
        resumes = call and paused and paused[0].is_like(call)
        answer = await self.request(
            {"call": call} | (paused[1] if paused and resumes else self._state)
        )
        if answer is None:
            raise Silent("ended by itself")
        state = {"history": answer["history"], "prompt": None}
        if call and answer["paused"]:
            self._paused = call, state | {"paused": answer["paused"]}
        elif answer["history"]:
            self._state = state
        return Reply(*answer["reply"])

    async def cancel(self) -> None:
        self.process.send({"cancel": True})
        self._state, self._paused = self._heard, None
