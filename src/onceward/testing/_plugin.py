"""The pytest plugin. It does nothing until a test asks for one of its fixtures."""

from collections.abc import Iterator

import pytest

from ._ledger import Ledger
from ._rig import Rig


@pytest.fixture(scope="session")
def onceward_rig() -> Iterator[Rig]:
    """Runs a workflow under each fault at each step, on a private PostgreSQL."""
    with Rig() as rig:
        yield rig


@pytest.fixture
def onceward_ledger(onceward_rig: Rig) -> Iterator[Ledger]:
    """A new, private ledger for the test's apps and subprocesses, on which it can skip time."""
    with onceward_rig.ledger() as ledger:
        yield ledger
