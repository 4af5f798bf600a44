"""Sends heartbeats during a long reference run, and stops one that takes too long."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

TIMEOUTS = 20
"""How many of the run's timeouts one step's references may take, beyond a multiple of the step's own time."""
_SIGNAL = signal.SIGVTALRM


class TookTooLong(BaseException):
    pass


class Deadline:
    def __init__(self, timeout: float, beat: Callable[[], None]) -> None:
        self._timeout, self._beat = timeout, beat
        self._deadline: float | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._main = threading.get_ident()
        self._interruptible = threading.current_thread() is threading.main_thread()
        if self._interruptible:
            signal.signal(_SIGNAL, self._give_up)
        threading.Thread(target=self._keep_time, name="rig-references", daemon=True).start()

    @contextmanager
    def lasting(self, expected: float) -> Iterator[None]:
        """Beat while the body runs. Past the limit it is interrupted; if it cannot be, the silence is a stall."""
        self._deadline = time.monotonic() + TIMEOUTS * (self._timeout + expected)
        try:
            yield
        finally:
            with self._lock:
                self._deadline = None

    def close(self) -> None:
        self._closed.set()

    def _keep_time(self) -> None:
        while not self._closed.wait(min(self._timeout / 4, 10)):
            with self._lock:
                if self._deadline is None:
                    continue
                if time.monotonic() < self._deadline:
                    self._beat()
                elif self._interruptible:
                    signal.pthread_kill(self._main, _SIGNAL)

    def _give_up(self, number: int, frame: FrameType | None) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._deadline = None
            raise TookTooLong
