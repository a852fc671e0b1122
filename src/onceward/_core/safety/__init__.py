"""What stops work or hides a value: holds, the circuit breaker, quarantine and secrets."""
