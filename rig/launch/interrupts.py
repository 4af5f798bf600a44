"""Defers SIGINT, SIGTERM and SIGHUP until the ranks are stopped and the report is written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_outermost: list[list[int]] = []


def have_arrived() -> bool:
    return any(_outermost)


@contextmanager
def deferred(*, reraise: bool = False) -> Iterator[list[int]]:
    """Yields the list to which arriving signals are added. Nested blocks and other threads share it."""
    if _outermost or threading.current_thread() is not threading.main_thread():  # only it can set handlers
        yield next(iter(_outermost), [])
        return
    arrived: list[int] = []
    with ExitStack() as stack:
        _outermost.append(arrived)
        stack.callback(_outermost.clear)
        for number in _SIGNALS:
            # `nohup` ignores SIGHUP, and a handler that was not set from Python cannot be restored.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous = signal.signal(number, lambda received, _: arrived.append(received))
                stack.callback(signal.signal, number, previous)
        yield arrived
    if arrived and reraise:
        signal.raise_signal(arrived[0])
