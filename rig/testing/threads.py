"""Makes an uncaught exception in a thread the test's own failure. To pytest it is only a warning."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Errors:
    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._earlier = set(threading.enumerate())
        self._errors: list[BaseException] = []
        if enabled:  # between the phases too
            threading.excepthook = self._record

    @contextmanager
    def raised(self) -> Iterator[None]:
        """Around one phase. A thread's exception is raised in place of the phase's own, which it may have caused."""
        if not self._enabled:
            yield
            return
        # Before 8.4, pytest sets a hook of its own for each phase.
        outer, threading.excepthook = threading.excepthook, self._record
        try:
            yield
        finally:
            threading.excepthook = outer
            if self._errors:
                first, self._errors = self._errors[0], []
                raise first

    def join(self) -> None:
        """Wait for the threads that the test has left running, as the interpreter does before it exits."""
        while self._enabled and (running := [each for each in threading.enumerate() if self._is_awaited(each)]):
            running[0].join()

    def _is_awaited(self, thread: threading.Thread) -> bool:
        # An executor's threads idle until it is shut down, and keep their exceptions in futures.
        owner = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
        return not thread.daemon and thread not in self._earlier and not owner.startswith("concurrent.futures.")

    def _record(self, arguments: threading.ExceptHookArgs) -> None:
        error = arguments.exc_value
        if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            error.add_note(f"It was raised in the thread {arguments.thread.name if arguments.thread else '?'}.")
            self._errors.append(error)
