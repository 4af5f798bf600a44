"""Appends a rank's events to its journal."""

import os
import threading
from pathlib import Path

import msgspec

from rig.journal.events import Event, Finished, Header


class JournalWriter:
    """Each event is handed to the operating system at once, so it outlives a killed process."""

    def __init__(self, path: Path, header: Header) -> None:
        self._file = path.open("xb", buffering=0)
        self._encoder = msgspec.json.Encoder()
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._broken = False
        self._step = self._lines = 0
        self.write(header)

    def write(self, event: Event | Header) -> None:
        """After a failed write, as on a full disk, nothing follows: the journal lacks its end, and is no pass."""
        if self._broken or os.getpid() != self._owner:  # a forked data loader inherits the hooks
            return
        with self._lock:
            if isinstance(event, Event):  # another thread's event may come after the step has moved on
                event.step = self._step = max(self._step, event.step)
            self._lines += 1
            if isinstance(event, Finished):
                event.line = self._lines
            line = self._encoder.encode(event) + b"\n"
            try:
                self._broken = self._file.write(line) != len(line)
            except OSError:
                self._broken = True

    def close(self) -> None:
        self._broken = True
        self._file.close()
