"""Appends a rank's events to its journal."""

import contextlib
import os
import threading
import time
from pathlib import Path

import msgspec

from rig.store.events import JOURNAL_FORMAT, Event, Finished, Header
from rig.store.lines import CONTINUED, continued

HEAD_BYTES, HEAD_SECONDS = 4 << 20, 30.0  # the first step that begins after either goes to the spool
SPOOL_FILE_BYTES, SPOOL_FILES = 1 << 20, 128


def spool_file(spool: Path, number: int) -> Path:
    return spool / f"{number}.jsonl"


class JournalWriter:
    """Each event is handed to the operating system at once, so it outlives a killed process.

    With a `spool`, a folder on this node, all but the first steps go there, and a `Packer` must move them on.
    """

    def __init__(self, path: Path, run_id: str, rank: int, algorithm: str, spool: Path | None = None) -> None:
        self._file = path.open("xb", buffering=0)
        self._encoder = msgspec.json.Encoder()
        self._lock = threading.RLock()
        self._owner, self._spool = os.getpid(), spool
        self.broken = False
        self._step = self._lines = 0
        self._head_bytes: int | None = None if spool is None else 0  # None: no switch to the spool is ahead
        self._head_ends = time.monotonic() + HEAD_SECONDS
        self._spooled, self._spooled_bytes = -1, 0  # the number of the spool's open file, and its size
        self.append(self.encode(Header(format=JOURNAL_FORMAT, run_id=run_id, rank=rank, fingerprint=algorithm)))

    @property
    def is_local(self) -> bool:
        """Whether `append` now writes to the spool, and not to the run's folder."""
        return self._spooled >= 0

    def write(self, event: Event) -> None:
        if self.broken or os.getpid() != self._owner:  # a forked data loader inherits the hooks
            return
        with self._lock, contextlib.suppress(OSError):
            self.append(self.encode(event))

    def encode(self, event: Event | Header) -> bytes:
        """The next line. Lines must be appended in the order in which they were encoded."""
        earlier = self._step
        if isinstance(event, Event):  # another thread's event may come after the step has moved on
            event.step = self._step = max(earlier, event.step)
        self._lines += 1
        if isinstance(event, Finished):
            event.line = self._lines
        line = self._encoder.encode(event) + b"\n"
        if self._head_bytes is not None:
            if self._step > earlier and (self._head_bytes >= HEAD_BYTES or time.monotonic() > self._head_ends):
                self._head_bytes = None
                return continued(self._lines) + line
            self._head_bytes += len(line)
        return line

    def append(self, line: bytes) -> None:
        """After a failed write, as on a full disk, nothing more is written. Without its end, a journal cannot pass."""
        try:
            if not self.is_local and CONTINUED in line:
                start, end, line = line.partition(CONTINUED)
                self._append(start + end)
                self._open_spool_file()
            elif self.is_local and self._spooled_bytes >= SPOOL_FILE_BYTES:
                self._open_spool_file()
            self._append(line)
        except OSError:
            self.broken = True
            raise

    def _append(self, line: bytes) -> None:
        self._spooled_bytes += len(line)
        while line and not self.broken:
            line = line[self._file.write(line) :]

    def _open_spool_file(self) -> None:
        """If the packer has fallen behind, the oldest events are given up, so that the node's disk does not fill."""
        assert self._spool is not None
        if not self.broken:
            self._file.close()
            self._spool.mkdir(exist_ok=True)
            self._file = spool_file(self._spool, self._spooled + 1).open("xb", buffering=0)
            self._spooled, self._spooled_bytes = self._spooled + 1, 0
            spool_file(self._spool, self._spooled - SPOOL_FILES).unlink(missing_ok=True)

    def close(self) -> None:
        self.broken = True
        self._file.close()
