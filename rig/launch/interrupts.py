"""Defers SIGINT, SIGTERM and SIGHUP until the ranks are stopped and the report is written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_holding: list[list[int]] = []


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the list to which arriving signals are added. Only the main thread gets signals."""
    if _holding:  # a sweep must learn that its cell was interrupted, and so must a supervisor's thread
        yield _holding[0]
        return
    if threading.current_thread() is not threading.main_thread():
        yield []
        return
    arrived: list[int] = []
    with ExitStack() as stack:
        _holding.append(arrived)
        stack.callback(_holding.clear)
        for number in _SIGNALS:
            # `nohup` ignores SIGHUP, and a handler that was not set from Python cannot be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous = signal.signal(number, lambda received, _: arrived.append(received))
                stack.callback(signal.signal, number, previous)
        yield arrived
