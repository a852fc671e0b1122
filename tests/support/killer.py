"""A worker that dies of one document, as of too little memory, while another is under way."""

import os
import signal
import sys
import time
from pathlib import Path

import onceward as ow

world, kind, version = Path(sys.argv[1]), *sys.argv[2:]
app = ow.App("shop", lease=2)  # which is also how long a suspect runs alone


def note(word):
    with world.open("a") as file:
        file.write(f"{word}\n")


def broken(doc: str) -> str:
    note(doc)
    time.sleep(0.1 if doc == "big" else 0.3)
    if doc == "big":
        os.kill(os.getpid(), signal.SIGKILL)
    return doc


def mended(doc: str) -> str:
    note(doc)
    return doc


options = {"name": "render"} if kind == "step" else {"name": "render", "idempotent": True}
render = (app.step if kind == "step" else app.tool)(**options)(globals()[version])


@app.workflow(key="doc")
def publish(doc: str) -> str:
    return render(doc)


with app:
    publish.start("small")
    publish.start("big")
    note("begun")
    time.sleep(120)
