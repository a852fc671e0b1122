"""Notes what plain JSON would lose of a value, and makes the value again from those notes."""
