"""The exceptions that reach users."""


class UsageError(ValueError):
    """Wrong usage or configuration (exit 2). The message names the key and the valid choices."""


class RunFailed(AssertionError):
    """Raised by `Report.raise_on_failure`. The message is the report as the terminal shows it."""


def is_error(exception: BaseException | None) -> bool:
    """False for what only directs the flow of a program, such as StopIteration or a script's own EarlyStop."""
    return type(exception) is Exception or any(each.__name__.endswith("Error") for each in type(exception).__mro__)
