"""Why a value cannot be stored or read back."""


class Unfit(ValueError):
    """Its message quotes nothing of the value, so it may be shown for a secret too."""
