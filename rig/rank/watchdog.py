"""A thread that records what an idle rank is doing, writes its late events, and kills it if its supervisor is gone."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import psutil

from rig.store.events import FORMAT, Collective, Idle
from rig.store.folder import encode, write_atomically
from rig.text import printable

_PAUSE_SECONDS = 0.25
_QUIET_SECONDS = 0.5


class Watchdog:
    def __init__(
        self,
        path: Callable[[float], Path],
        last_event: Callable[[], float],
        collective: Callable[[], Collective | None],
        supervisor: int | None = None,
        write_arrived: Callable[[], None] = lambda: None,
    ) -> None:
        """`path` says where to record a pause of so many seconds. `write_arrived` must not wait for a device."""
        self._write_arrived = write_arrived
        self._path, self._last_event, self._collective = path, last_event, collective
        self._supervisor, self._owner = supervisor, os.getpid()
        self._thread = threading.get_ident()
        self._working = threading.Lock()
        self._stopped = False
        self._written: Idle | None = None
        self._files: set[Path] = set()
        _thread.start_new_thread(self._run, ())  # unseen by `threading.enumerate`

    def stop(self) -> None:
        """The last record is kept. A thread that is inside torch as the interpreter ends would abort the process."""
        if os.getpid() == self._owner:
            with self._working:
                self._stopped = True

    def _run(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            if self._stopped:
                return
            with contextlib.suppress(Exception):
                if self._supervisor is not None and not is_running(self._supervisor):
                    os.kill(self._owner, signal.SIGKILL)
                self._write_arrived()
                self._record()

    def _record(self) -> None:
        since, written = self._last_event(), self._written
        if written is not None and written.since != since:
            self._written = written = None
            while self._files:
                self._files.pop().unlink(missing_ok=True)
        seconds = time.time() - since
        if seconds > (_QUIET_SECONDS if written is None else written.seconds * 1.1 + _QUIET_SECONDS):
            stack = _format(sys._current_frames().get(self._thread))
            self._written = Idle(format=FORMAT, since=since, seconds=seconds, stack=stack)
            with self._working:  # never held over a file operation, which a stalled mount would block
                if self._stopped:
                    return
                self._written.collective = collective = self._collective()
            if (
                written is not None
                and collective is not None
                and collective.pending
                and collective == written.collective
            ):
                self._written.waited = written.waited + seconds - written.seconds
            self._files.add(path := self._path(seconds))
            write_atomically(path, encode(self._written))


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _format(frame: FrameType | None) -> str:
    """In faulthandler's format, innermost first."""
    lines = []
    while frame is not None:
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}\n')
        frame = frame.f_back
    return printable("".join(lines))
