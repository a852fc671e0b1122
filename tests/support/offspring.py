"""An app that a child process can import. Its provider's records are the file in $RECORDS."""

import os
from contextvars import ContextVar

import onceward as ow
from onceward._app.execute import handover

app = ow.App("shop")
team = handover.carry(ContextVar("team", default=None))


@app.tool(key="order")
def charge(order: str) -> int:
    with open(os.environ["RECORDS"], "a") as records:
        records.write(order + "\n")
    return os.getpid()


@app.tool(read_only=True)
def balance(order: str) -> int:
    return 0


@app.step
def draft(order: str) -> str:
    return order


def call(name, order, environment):
    """A fork server has the environment of the test that first needed it."""
    os.environ.update(environment)
    return globals()[name](order)


def report(answers, *given):
    try:
        answers.put(call(*given))
    except ow.Error as error:
        answers.put(error)


def effect_id():
    return ow.current().effect_id


def current_team():
    return team.get()
