"""Uses a site over HTTP, with a credential and no access to its database."""

from ._client import Claim, Client, Receipt
from ._remote.app import App

__all__ = ["App", "Claim", "Client", "Receipt"]
