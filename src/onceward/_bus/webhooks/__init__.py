"""Takes in what providers sign with schemes of their own."""
