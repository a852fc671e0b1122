"""Clients that behave as models do, behind the gateway and an adapter."""
