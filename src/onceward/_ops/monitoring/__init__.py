"""What a running process tells the outside: notices of holds, metrics, spans and health."""
