"""The callback through which long computations report progress."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Called with a stage name and its completed fraction (0 to 1, or None if unknown). It may raise to cancel."""


def ignore_progress(stage: str, fraction: float | None) -> None:
    """Ignore a progress report. This is the default `Progress`."""
