"""Puts your own workflow through a lost request, a lost reply and a crash at each of its steps.

It also gives ordinary tests a private ledger, whose clock they can move.
"""

from ._ledger import Ledger
from ._rig import Rig
from ._trial import Trial

__all__ = ["Ledger", "Rig", "Trial"]
