"""Exceptions for users. Each message names the cause and a remedy."""

# Windows refuses to replace a file that is open, such as summary.csv in a spreadsheet.
OS_ERROR_REMEDY = (
    "Check the path, its permissions and the free space, close any program that has it open, and run again."
)


class KbpError(Exception):
    """Base class of the errors that interfaces show without a traceback."""


class InputError(KbpError):
    """A file or a parameter is invalid (exit code 2)."""


class RunError(KbpError):
    """The input was valid, but the run failed (exit code 1)."""
