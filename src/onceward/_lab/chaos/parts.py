"""The parts of a cycle, and the extras that they need."""

from importlib.util import find_spec
from typing import NamedTuple

from ..._extras import install_command

WORKFLOWS, WAITS, RESTORES = "workflows", "waits", "restores"


class Needs(NamedTuple):
    extra: str
    packages: tuple[str, ...]
    preload: tuple[str, ...]  # what its processes would each have to import


NEEDS = {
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
