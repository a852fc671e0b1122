"""A workspace's files: private copies of a folder, their snapshots, and putting changes back.

Nothing here knows of the ledger. Only `home` and `sandbox` can be imported without pygit2.
"""
