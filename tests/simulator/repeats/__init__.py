"""Models and clients that call again, behind the gateway or an adapter."""
