"""The provider, which deduplicates nothing. Run as a script, it is an MCP server on stdio.

Its record is a file, so that it outlasts any process. It speaks the protocol itself and imports
nothing of Onceward, so that it starts at once, and can lose a reply or die at a chosen point.
"""

import fcntl
import json
import os
import sys
import threading
import time
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

WRITES = ("charge", "ship", "mail")
FIND = "find"
LONGEST_STALL = 60.0


class Fault(StrEnum):
    ERRS_AFTER = "errs after acting"
    ERRS_BEFORE = "errs before acting"
    REPLY_LOST = "loses its reply"
    DIES_AFTER = "dies after acting"
    DIES_BEFORE = "dies before acting"


class Request(NamedTuple):
    operation: str
    id: str  # of the effect, if Onceward has sent it
    fault: str | None
    receipt: str | None  # None if it did not act


class Shop:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._record = folder / "requests.jsonl"

    def open(self, faults: dict[str, list[Fault]]) -> None:
        """`faults` are those of each operation's first requests."""
        self.folder.mkdir(parents=True)
        self._record.touch()
        (self.folder / "faults.json").write_text(json.dumps(faults))

    def requests(self) -> list[Request]:
        return [Request(*json.loads(line)) for line in self._record.read_text().split("\n")[:-1]]

    def stall(self, operation: str) -> Path:
        """While this file exists, requests for the operation act and are not answered."""
        return self.folder / f"stall {operation}"

    def write(self, operation: str, id: str) -> Request:
        faults = json.loads((self.folder / "faults.json").read_text()).get(operation, [])
        with self._record.open("a") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            earlier = self.requests()
            nth = sum(request.operation == operation for request in earlier)
            fault = faults[nth] if nth < len(faults) else None
            acts = fault not in (Fault.ERRS_BEFORE, Fault.DIES_BEFORE)
            request = Request(operation, id, fault, f"receipt-{len(earlier)}" if acts else None)
            record.write(json.dumps(request) + "\n")
        deadline = time.monotonic() + LONGEST_STALL
        while self.stall(operation).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return request

    def find(self, id: str) -> str | None:
        return next((r.receipt for r in self.requests() if r.id == id and r.receipt), None)


def _tool(name: str, *arguments: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {one: {"type": "string"} for one in arguments}}
    return {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": name == FIND}}


TOOLS = {name: _tool(name, "order", "note", "idempotency_key") for name in WRITES}
TOOLS[FIND] = _tool(FIND, "id")


def _call(shop: Shop, params: dict[str, Any]) -> dict[str, Any] | None:
    tool, arguments = params["name"], params["arguments"]
    if tool == FIND:
        return _result(shop.find(arguments["id"]) or "nothing")
    id = params.get("_meta", {}).get("onceward/key", "")
    request = shop.write(f"{tool} {arguments['order']}", id)
    if request.fault in (Fault.DIES_AFTER, Fault.DIES_BEFORE):
        os._exit(1)
    if request.fault in (Fault.ERRS_AFTER, Fault.ERRS_BEFORE):
        return _result(f"Error executing tool {tool}: upstream timed out") | {"isError": True}
    return None if request.fault else _result(request.receipt)


def _result(text: str | None) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}]}


def _answer(shop: Shop, message: dict[str, Any]) -> None:
    reply: dict[str, Any] = {"error": {"code": -32601, "message": "Method not found"}}
    if message["method"] == "initialize":
        about = {"serverInfo": {"name": "shop", "version": "1"}, "capabilities": {"tools": {}}}
        reply = {"result": about | {"protocolVersion": message["params"]["protocolVersion"]}}
    elif message["method"] == "tools/list":
        reply = {"result": {"tools": list(TOOLS.values())}}
    elif message["method"] == "tools/call":
        if (result := _call(shop, message["params"])) is None:
            return
        reply = {"result": result}
    os.write(1, json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}).encode() + b"\n")


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            threading.Thread(target=_answer, args=(Shop(Path(sys.argv[1])), message)).start()
