"""Tries code on unfinished workflows before it is deployed. Nothing is written or sent."""
