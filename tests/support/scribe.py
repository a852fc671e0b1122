"""`scribe FOLDER SIGNAL` is an MCP server that appends lines to FOLDER/log.

After the line `slow`, it makes SIGNAL.waits and waits for SIGNAL.go. After `failing` it raises,
and after `deep` it makes more levels of folders than a workspace takes.
"""

import sys
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("scribe")


@server.tool()
def append(line: str) -> str:
    folder, signal = map(Path, sys.argv[1:])
    with open(folder / "log", "a") as log:
        print(line, file=log)
    if line == "slow":
        signal.with_suffix(".waits").touch()
        while not signal.with_suffix(".go").exists():
            time.sleep(0.02)
    if line == "failing":
        raise ValueError("it broke")
    if line == "deep":
        (folder / ("deep/" * 151)).mkdir(parents=True)
    return f"wrote {line}"


if __name__ == "__main__":
    server.run()
