"""Tells how to install an optional extra."""

import shlex
import sys
from importlib.util import find_spec


def install_command(extra: str) -> str:
    """For this very environment. In another, the name would not stand for the installed package."""
    wanted = f"onceward[{extra}]"
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", wanted])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, wanted])
