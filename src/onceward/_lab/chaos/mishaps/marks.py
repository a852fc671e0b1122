"""What the rig and its workers tell each other about jobs. Marks are files, to outlast a kill."""

import asyncio
import shutil
from pathlib import Path

from .plan import Job

BEGIN = "begin"  # the job may be started
WAITING = "waiting"  # it has come to its stage
GO = "go"  # it may leave its stage, or its step's service is back
STRUCK = "struck"  # its mishap has happened

_POLL = 0.1


class Marks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "marks"

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()

    def set(self, job: Job, mark: str) -> None:
        (self._folder / job.item(mark)).touch()

    def has(self, job: Job, mark: str) -> bool:
        return (self._folder / job.item(mark)).exists()

    async def wait(self, job: Job, mark: str) -> None:
        while not self.has(job, mark):
            await asyncio.sleep(_POLL)
