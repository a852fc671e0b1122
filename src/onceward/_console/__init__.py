"""The web console, where a person clears what is held."""
