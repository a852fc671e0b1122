"""Keeps the ledger's last known end outside its database, where a restore does not reach it."""

from ... import _settings
from .database import DatabaseWitness
from .folder import FolderWitness
from .mark import Mark, Witness

__all__ = ["Mark", "Witness", "chosen"]


def chosen() -> Witness:
    """The witness that the settings name."""
    place = _settings.witness()
    if isinstance(place, str):
        return DatabaseWitness(place)
    return FolderWitness(place or _settings.home() / "witness", named=place is not None)
