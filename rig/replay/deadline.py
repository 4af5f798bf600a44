"""Sends heartbeats during a long reference run, and stops one that takes too long."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_TIMEOUTS = 20  # a step's references may take this multiple of the run's timeout plus their expected time
_SIGNAL = signal.SIGVTALRM


class DeadlineExceeded(BaseException):
    """Raised in the main thread. The user's `except Exception` cannot catch it."""


class Deadline:
    def __init__(self, timeout: float, heartbeat: Callable[[], None]) -> None:
        self._timeout, self._heartbeat = timeout, heartbeat
        self._deadline: float | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._main = threading.get_ident()
        self._interruptible = threading.current_thread() is threading.main_thread()
        if self._interruptible:
            signal.signal(_SIGNAL, self._interrupt)
        threading.Thread(target=self._watch, name="rig-references", daemon=True).start()

    @contextmanager
    def limit(self, expected_seconds: float) -> Iterator[None]:
        """Send heartbeats until the limit, then interrupt the body. If that fails, the supervisor sees a stall."""
        self._deadline = time.monotonic() + _TIMEOUTS * (self._timeout + expected_seconds)
        try:
            yield
        finally:
            with self._lock:
                self._deadline = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._timeout / 4, 10)):
            with self._lock:
                if self._deadline is None:
                    continue
                if time.monotonic() < self._deadline:
                    self._heartbeat()
                elif self._interruptible:
                    signal.pthread_kill(self._main, _SIGNAL)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._deadline = None
            raise DeadlineExceeded
