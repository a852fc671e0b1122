"""How long to pause before trying again."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """In seconds. Callers that many run at once add their own jitter."""

    first: float
    longest: float

    def after(self, failures: int) -> float:
        """Doubles with each failure in a row."""
        return min(self.first * 2.0 ** min(failures - 1, 30), self.longest)

    def lasting(self, trouble: float) -> float:
        """Half of the time that the trouble has lasted, where nobody counts the failures."""
        return min(max(trouble / 2, self.first), self.longest)
