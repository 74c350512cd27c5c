"""How slow work on data reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with what is being done, how much of it is done, and the total if that is known."""


def silent(what: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that shows none."""
