"""Tells how to install an optional extra."""

import shlex
import sys
from importlib.util import find_spec


def install_command(*extras: str) -> str:
    """Names this very environment, and the extras' own packages.

    Onceward is installed from a clone, so its name could stand for somebody else's package.
    """
    from importlib.metadata import requires

    markers = {f"extra == {extra!r}" for extra in extras}
    listed = (line.partition("; ") for line in requires("onceward") or ())
    wanted = [requirement for requirement, _, marker in listed if marker in markers]
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
