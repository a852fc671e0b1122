"""Keeps the ledger's last known end outside its database, where a restore does not reach it."""

from ... import _settings
from .database import DatabaseWitness
from .folder import FolderWitness
from .mark import Mark, Witness

__all__ = ["Mark", "Witness", "chosen"]


def chosen(embedded: bool) -> Witness:
    """The witness that the settings name, for the embedded database or for another."""
    place, home = _settings.witness(), _settings.home()
    if isinstance(place, str):
        return DatabaseWitness(place)
    folder = place or home / "witness"
    return FolderWitness(folder, place is not None, embedded and folder.is_relative_to(home))
