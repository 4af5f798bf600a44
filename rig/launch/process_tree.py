"""Ends child processes when their parent ends. It needs `prctl`, which only Linux has."""

import contextlib
import ctypes
import signal
import sys
import time
from collections.abc import Iterable

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)
KILL_SECONDS = 10.0  # a hung driver or mount can keep a killed process alive for ever


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_children() -> None:
    """Kill all descendants. After `adopt_orphans`, that includes daemons."""
    deadline = time.monotonic() + KILL_SECONDS
    while (children := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        send_signal(children, signal.SIGKILL)
        psutil.wait_procs(children, timeout=0)
        time.sleep(0.002)


def descendants(pids: Iterable[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.update(psutil.Process(pid).children(recursive=True))
    return found


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)
