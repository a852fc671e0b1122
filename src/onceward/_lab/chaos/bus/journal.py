"""What senders and handlers note outside the database, where no fault of a cycle can undo it."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

ACKNOWLEDGED, BEGUN, ENDED = "acknowledged", "begun", "ended"


class Note(NamedTuple):
    at: float  # a `time.monotonic()`, which a host shares
    pid: int
    what: str
    name: str
    attempt: str  # tells apart the tries of a handler, or of a transaction


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "messages.jsonl"
        self.struck = folder / "struck"  # exists once the cycle's first fault has been dealt

    def clear(self) -> None:
        self.path.write_text("")
        self.struck.unlink(missing_ok=True)

    def note(self, what: str, name: str, attempt: str = "") -> None:
        line = json.dumps(Note(time.monotonic(), os.getpid(), what, name, attempt))
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\n{line}\n".encode())

    def read(self, what: str) -> list[Note]:
        """A line that a kill has cut short is left out."""
        lines = (line for line in self.path.read_text().splitlines() if line.endswith('"]'))
        notes = (Note(*json.loads(line)) for line in lines)
        return [note for note in notes if note.what == what]

    def acknowledged(self) -> set[str]:
        return {note.name for note in self.read(ACKNOWLEDGED)}
