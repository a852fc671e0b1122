"""An MCP server on stdio that notes each call in the file that it is given."""

import sys

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("bank")


def note(text):
    with open(sys.argv[1], "a") as file:
        print(text, file=file)


@server.tool()
def pay(invoice: str) -> str:
    note(invoice)
    if invoice == "bad":
        raise TimeoutError("the bank gave no reply")
    return "paid"


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def flush() -> str:
    note("flush")
    return "flushed"


if __name__ == "__main__":
    server.run()
