"""Does a watched process's file operations on a thread, so that a stalled mount does not block its training."""

import _thread
import queue
import socket
import time
from collections.abc import Callable

from rig.errors import from_signal_handler
from rig.rank.script.spec import Notice, ScriptSpec

_PROMPT_SECONDS = 0.25
_MOST_QUEUED_BYTES = 64 << 20
_HEARTBEAT_SECONDS = 0.1
_Queue = queue.SimpleQueue[tuple[Callable[[], object], int, _thread.LockType] | None]


class BackgroundWriter:
    """The caller waits for each write, so that what it wrote outlives a crash or SIGKILL.

    Once a write is late, the next ones are queued without waiting, until the thread has caught up.
    Failures go to the supervisor's socket, and the run then cannot pass. An instance does not survive a fork.
    """

    def __init__(self, spec: ScriptSpec) -> None:
        self._spec = spec
        self._queue: _Queue | None = None
        self._late: _thread.LockType | None = None  # held until the latest operation is done
        self._queued_bytes = self._done_bytes = 0
        self._last_heartbeat = 0.0

    @property
    def has_caught_up(self) -> bool:
        return self._late is None or not self._late.locked()

    def write(self, operation: Callable[[], object], size: int = 0) -> bool:
        """False if the queue is full."""
        if self.has_caught_up:
            self._submit(operation, size, _PROMPT_SECONDS)
        elif self._queued_bytes - self._done_bytes < _MOST_QUEUED_BYTES:
            self._submit(operation, size, 0)
            self.heartbeat()
        else:
            self.notify("problem", f"{_MOST_QUEUED_BYTES >> 20} MiB of events were waiting to be written")
            return False
        return True

    def complete(self, operation: Callable[[], object]) -> bool:
        """Wait for this operation and for all before it. False if they take too long."""
        if not (done := self._submit(operation, 0, self._spec.folder_timeout)):
            self.notify("problem", f"it did not answer for {self._spec.folder_timeout:g} s")
        return done

    def heartbeat(self) -> None:
        """For progress that no journal shows."""
        if (now := time.monotonic()) - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            self.notify("heartbeat")

    def notify(self, notice: Notice, problem: str = "") -> None:
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(0 if notice == "heartbeat" else self._spec.folder_timeout)
                sender.connect(f"\0{self._spec.socket}")
                sender.send(f"{self._spec.token} {notice} {problem}".encode(errors="replace"))
        except Exception as error:
            if from_signal_handler(error):
                raise

    def close(self) -> None:
        """End the thread, until the next operation."""
        if self._queue is not None:
            self._queue.put(None)
        self._queue = None

    def _submit(self, operation: Callable[[], object], size: int, seconds: float) -> bool:
        if self._queue is None:
            try:
                _thread.start_new_thread(self._run, (fresh := _Queue(),))  # unseen by `threading.enumerate`
            except RuntimeError as error:
                self.notify("problem", str(error))
                return False
            self._queue = fresh
        (done := _thread.allocate_lock()).acquire()
        self._queued_bytes += size
        self._queue.put((operation, size, done))
        self._late = None if done.acquire(timeout=seconds) else done
        return self._late is None

    def _run(self, operations: _Queue) -> None:
        for operation, size, done in iter(operations.get, None):
            try:
                operation()
            except Exception as error:
                self.notify("problem", getattr(error, "strerror", None) or repr(error))
            self._done_bytes += size
            done.release()
