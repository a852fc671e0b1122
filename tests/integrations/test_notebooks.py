"""Cells that are run again, in IPython and at Python's own prompt."""

import json
import subprocess
import sys

import pytest
from support import howtos

import onceward as ow

SHELL = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.load(sys.stdin):
    shell.run_cell(cell).raise_error()
"""
START = """
import asyncio, time
import onceward as ow
acts = []
def refused(why, call):
    try:
        call()
    except ow.Invalid as error:
        assert why in str(error), error
    else:
        raise AssertionError("it was not refused")
def until(condition):
    while not condition():
        time.sleep(0.02)
"""
APP = 'app = ow.App("shop")'
CODE = """
@app.tool(key="order")
def charge(order: str) -> str:
    acts.append(("VERSION", order))
    return "VERSION"
@app.step
def note() -> str:
    return "VERSION"
@app.workflow(key="order")
def book(order: str) -> list:
    app.receive_sync("go")
    return [charge(order), note()]
@app.inbox("mail")
def handle(message):
    acts.append(("VERSION", message.payload))
"""
OLD, NEW = (CODE.replace("VERSION", version) for version in ("old", "new"))


def run(folder, line, text, env):
    env = env | {"IPYTHONDIR": str(folder / "ipython")}
    options = {"capture_output": True, "text": True, "timeout": 100, "cwd": folder, "env": env}
    done = subprocess.run([sys.executable, *line], input=text, **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def in_ipython(ledger, folder, *cells):
    return run(folder, ["-c", SHELL], json.dumps(cells), ledger.env)


def test_a_cell_replaces_what_it_declared_and_keys_still_hold(ledger, tmp_path):
    hooks = """
@charge.undo
def refund(result): acts.append("VERSION refund")
@charge.lookup
def find(order): ...
@book.check
def veto(staged): acts.append("VERSION check")
@app.on_hold
def notify(hold): ...
"""
    (tmp_path / "twice.py").write_text(
        "from __main__ import app\n" + "@app.tool\ndef same(): ...\n" * 2
    )
    (tmp_path / "other.py").write_text("from __main__ import app\n@app.tool\ndef charge(): ...")
    in_ipython(
        ledger,
        tmp_path,
        *(START, APP, OLD, OLD),
        'charge("1"); book.start("2"); app.send_sync("mail", "a"); earlier = charge, book',
        "until(lambda: len(acts) == 2)",
        NEW,
        *(hooks.replace("VERSION", version) for version in ("old", "new")),
        """
assert (charge("1"), charge("3")) == ("old", "new")
app.signal_sync("book:2", "go")
assert app.result_sync("book:2") == ["new", "new"]
app.send_sync("mail", "b")
until(lambda: len(acts) == 6)
try:
    with app.begin("chat"):
        charge("4")
        raise ValueError
except ValueError:
    pass
assert acts[2:] == [
    ("new", "3"), ("new", "2"), "new check", ("new", "b"), ("new", "4"), "new refund"
], acts
for one in earlier:
    refused("declared again", lambda: one("5"))
refused("already has a tool named same", lambda: __import__("twice"))
refused("already has a tool named charge", lambda: __import__("other"))
refused("already has a tool named x", lambda: [app.tool(name="x")(lambda: 1) for _ in "ab"])
""",
    )


def test_an_app_that_is_made_again_stops_the_earlier_one(ledger, tmp_path):
    in_ipython(
        ledger,
        tmp_path,
        *(START, APP, OLD, 'other = ow.App("other")'),
        'charge("1"); book.start("2"); other.send_sync("nobody", 1)',
        APP,
        'refused("The app shop has been declared again", lambda: charge("3"))',
        NEW,
        """
for number in range(10):
    other.send_sync("mail", number)
await app.signal("book:2", "go")
assert await app.result("book:2") == ["new", "new"]
assert charge("1") == "old"
until(lambda: len(acts) == 12)
assert [act for act in acts if act[0] == "old"] == [("old", "1")], acts
""",
    )


def test_pythons_own_prompt(ledger, tmp_path):
    tool = '@app.tool(key="n")\ndef f(n: int) -> str: return "{}"\n\nprint(f(1), f({}))\n'
    typed = f"import onceward as ow\n{APP}\n{tool.format('old', 2)}{tool.format('new', 3)}"
    assert run(tmp_path, ["-i"], typed, ledger.env) == "old old\nold new\n"


def test_a_program_replaces_nothing():
    code = "@app.inbox('mail')\ndef handle(message): ..."
    names = {"app": ow.App("shop"), "__name__": "__main__"}
    exec(code, names)
    with pytest.raises(ow.Invalid, match="already has an inbox"):
        exec(code, names)


def test_the_howto(ledger, tmp_path):
    cells = howtos.examples("notebooks")
    shown = in_ipython(ledger, tmp_path, *cells, *cells[1:], *cells)
    assert (shown.count("charging 7"), shown.count("'receipt'")) == (1, 3)
