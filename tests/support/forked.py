"""Runs a command in a process of its own, forked from one that has already done the imports."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["onceward._cli", "onceward._app.host", "rich.console"])

_STREAMS = ("stdin", "stdout", "stderr")


def run(arguments, input=""):
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in _STREAMS]
        paths[0].write_text(input)
        process = _context.Process(target=_main, args=(arguments, dict(os.environ), paths))
        process.start()
        process.join()
        return CompletedProcess(arguments, process.exitcode, *map(Path.read_text, paths[1:]))


def _main(arguments, environment, paths):
    from onceward._cli import main

    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(paths):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    sys.stdin, sys.argv = open(0), ["onceward", *arguments]  # noqa: SIM115
    main()
