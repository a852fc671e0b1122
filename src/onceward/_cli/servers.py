"""What the commands that ask an MCP server share."""

import re
from importlib.util import find_spec
from typing import Any

from typer.core import TyperCommand

from .._core.errors import Misconfigured
from .._extras import install_command
from . import logs

COMMAND = "onceward.audit.command"
HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([ -~]*?) *", re.ASCII)


def prepare(command: str) -> None:
    if not all(map(find_spec, ("jmespath", "mcp"))):
        raise Misconfigured(f"`onceward {command}` needs an extra: {install_command('mcp')}")
    # The SDK would print what a server sent, with tracebacks.
    logs.nowhere()


class WithCommand(TyperCommand):
    """Only what follows -- is ever run, so a file's name cannot be taken for a command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[COMMAND] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])
