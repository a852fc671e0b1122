"""What speaks HTTP: the API, the console and the relay."""
