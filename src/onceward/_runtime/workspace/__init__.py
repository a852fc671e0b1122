"""Ties a workspace's files to its workflow. Only `keeper` and `hooks` are imported up front."""
