"""Appends a rank's events to its journal."""

import contextlib
import os
import threading
from pathlib import Path

import msgspec

from rig.store.events import FORMAT, Event, Finished, Header


class JournalWriter:
    """Each event is handed to the operating system at once, so it outlives a killed process."""

    def __init__(self, path: Path, run_id: str, rank: int, algorithm: str) -> None:
        self._file = path.open("xb", buffering=0)
        self._encoder = msgspec.json.Encoder()
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self.broken = False
        self._step = self._lines = 0
        self.append(self.encode(Header(format=FORMAT, run_id=run_id, rank=rank, fingerprint=algorithm)))

    def write(self, event: Event) -> None:
        if self.broken or os.getpid() != self._owner:  # a forked data loader inherits the hooks
            return
        with self._lock, contextlib.suppress(OSError):
            self.append(self.encode(event))

    def encode(self, event: Event | Header) -> bytes:
        """The next line. Lines must be appended in the order in which they were encoded."""
        if isinstance(event, Event):  # another thread's event may come after the step has moved on
            event.step = self._step = max(self._step, event.step)
        self._lines += 1
        if isinstance(event, Finished):
            event.line = self._lines
        return self._encoder.encode(event) + b"\n"

    def append(self, line: bytes) -> None:
        """After a failed write, as on a full disk, nothing more is written. Without its end, a journal cannot pass."""
        try:
            while line and not self.broken:
                line = line[self._file.write(line) :]
        except OSError:
            self.broken = True
            raise

    def close(self) -> None:
        self.broken = True
        self._file.close()
