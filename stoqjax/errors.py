"""Error types. Every message names the cause and, where there is one, the remedy."""

from typing import Any


class StoqjaxError(Exception):
    """Base of every error that stoqjax raises on purpose."""


class InvalidInput(StoqjaxError, ValueError):
    """An argument or a file is malformed."""


class NotStoquastic(StoqjaxError, ValueError):
    """No conjugation of sites by Z makes every off-diagonal entry non-positive."""


class TooLarge(StoqjaxError):
    """The input, or the work that it needs, is past a stated limit."""


class Unfinished(StoqjaxError):
    """A long computation has ended early. `partial` holds the result so far, or None."""

    def __init__(self, message: str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = partial


class NotConverged(Unfinished):
    """The requested accuracy was not reached."""


class NotSaved(Unfinished, OSError):
    """A checkpoint could not be written."""
