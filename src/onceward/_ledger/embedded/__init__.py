"""A private, durable PostgreSQL in a folder, for those who bring no server of their own."""

from onceward._ledger.embedded.cluster import SUPERUSER, Cluster
from onceward._ledger.embedded.share import Share, acquire, exists

__all__ = ["SUPERUSER", "Cluster", "Share", "acquire", "exists"]
