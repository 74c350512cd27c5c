"""Portable arithmetic: every output element is one fixed sequence of correctly rounded operations.

The order of those operations is a stored format, described in docs/numerics.md.
"""

VERSION = 2


def version_for(legacy: bool) -> int:
    """A run that began before 0.3 keeps the first order, also when it is resumed, continued or replayed."""
    return 1 if legacy else VERSION


class NotPortable(Exception):
    """The model does something that has no portable form. The message names it."""
