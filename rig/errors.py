"""The exceptions that reach users."""


class UsageError(ValueError):
    """Wrong usage or configuration (exit 2). The message names the key and the valid choices."""


class RunFailed(AssertionError):
    """Raised by `Report.raise_on_failure`. The message is the report as the terminal shows it."""
