"""What a person can see and decide."""
