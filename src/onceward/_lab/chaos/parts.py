"""The parts of a cycle, and the extras that they need."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..._core.errors import Misconfigured
from ..._extras import install_command

WORKFLOWS, WAITS, RESTORES, REMOTE = "workflows", "waits", "restores", "remote"

_IN_A_CLONE = Path(__file__).parents[4] / "clients" / "typescript"
_OF_A_SERVER = (
    *("_remote.sessions", "_web.console.pages"),
    *("_web.api.endpoints", "_web.api.running", "_web.api.sites", "_web.api.webhooks"),
)


class Needs(NamedTuple):
    extra: str
    packages: tuple[str, ...]
    preload: tuple[str, ...]  # what its processes would each have to import


NEEDS = {
    REMOTE: Needs(
        "server",
        (
            "fastapi",
            "jinja2",
            "prometheus_client",
            "python_multipart",
            "standardwebhooks",
            "uvicorn",
        ),
        (f"{__package__}.remote.programs", *(f"onceward.{name}" for name in _OF_A_SERVER)),
    ),
    "gateway": Needs(
        "mcp", ("mcp", "jmespath"), ("onceward._cli", "onceward._mcp.gateway.running")
    ),
    "adapter": Needs("pydantic-ai", ("pydantic_ai",), (f"{__package__}.models.agent",)),
}
PARTS = (WORKFLOWS, WAITS, RESTORES, *NEEDS)


def lacking() -> dict[str, str]:
    """Why each part that cannot be run here cannot."""
    return {
        part: f"it needs an extra: {install_command(needs.extra)}"
        for part, needs in NEEDS.items()
        if not all(map(find_spec, needs.packages))
    }


def typescript(folder: Path | None) -> str | None:
    """The entry of the TypeScript package in that folder, or else of the clone's, if it can run."""
    entry = (folder or _IN_A_CLONE) / "dist" / "index.js"
    if entry.is_file() and shutil.which("node"):
        return str(entry.resolve())
    if folder:
        raise Misconfigured(f"TypeScript agents need node on PATH, and the built file {entry}.")
    return None
