"""A private, durable PostgreSQL in a folder, for those who bring no server of their own."""

from onceward._embedded.cluster import SUPERUSER, Cluster
from onceward._embedded.share import Share, acquire, exists

__all__ = ["SUPERUSER", "Cluster", "Share", "acquire", "exists"]
