"""The rig's exceptions, and functions that classify a script's exceptions."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """Wrong usage or configuration (exit 2). The message names the key and the valid choices."""


class CannotStart(RuntimeError):
    """The run cannot start, although its input is valid (exit 3)."""


class Interrupted(CannotStart):
    """A signal arrived before the ranks were started."""


class RunFailed(AssertionError):
    """Raised by `Report.raise_on_failure`. The message is the report as the terminal shows it."""


@contextmanager
def prefixed(prefix: str, kind: type[UsageError] = UsageError) -> Iterator[None]:
    """Say where an error of this kind occurred, such as in which file or cell."""
    try:
        yield
    except kind as error:
        error.args = (f"{prefix}{error}",)
        raise


def is_error(exception: BaseException | None) -> bool:
    """False for control flow, such as StopIteration or a script's own EarlyStop."""
    return type(exception) is Exception or any(each.__name__.endswith("Error") for each in type(exception).__mro__)


def from_signal_handler(error: BaseException) -> bool:
    """A script's signal handler can run inside the rig's code, but what it raises belongs to the script.

    A handler is recognised by its argument, which is the frame that it interrupted.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        arguments = inspect.getargvalues(frame)
        given = [arguments.locals.get(name) for name in arguments.args]
        given += rest if isinstance(rest := arguments.locals.get(arguments.varargs or ""), tuple) else ()
        if frame.f_back is not None and any(each is frame.f_back for each in given):
            return True
    return False
