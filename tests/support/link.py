"""The faulty link to PostgreSQL, which the tests share with `onceward chaos`."""

from onceward._lab.chaos.link import Link

__all__ = ["Link"]
