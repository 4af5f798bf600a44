"""Runs outside the ranks: detects exits and stalls, stops the remaining ranks, and records how each ended."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

from rig.launch import process_tree
from rig.launch.stopwatch import Stopwatch
from rig.store.folder import STACK_SIGNAL, RankFolder, encode, stat_shared, write_atomically
from rig.store.reader import has_finished
from rig.store.records import Cause, Ending

POLL_SECONDS = 0.01
GRACE_SECONDS = 1.0  # for the peers of a failed rank to write down errors of their own
_STACK_SECONDS = 1.0
_ASK_SECONDS = 1.0
_MEASURE_SECONDS = 0.1


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...


@dataclass(frozen=True)
class Rank:
    process: Process
    folder: RankFolder


class StallDetector:
    """Follows the journals of a whole job, for a reason to stop it. `heartbeats` counts progress that they lack."""

    def __init__(
        self, timeout: float | None, fail_fast: Callable[[], bool] | None, heartbeats: Callable[[], int] = int
    ) -> None:
        self.journals: list[Path] = []
        self._timeout, self._fail_fast, self._heartbeats = timeout, fail_fast, heartbeats
        self._written = -1
        self._stopwatch = Stopwatch()
        self._last_event = self._last_asked = self._next_measure = 0.0

    def look(self, on_progress: Callable[[], None]) -> Cause | None:
        now = self._stopwatch.read()
        if now >= self._next_measure:
            self._next_measure = now + min(_MEASURE_SECONDS, (self._timeout or 1) / 2)
            if (size := sum(map(size_of, self.journals)) + self._heartbeats()) != self._written:
                self._written, self._last_event = size, now
                on_progress()
        if self._fail_fast is not None and now - self._last_asked >= _ASK_SECONDS:
            if self._fail_fast():
                return "fail-fast"
            self._last_asked = self._stopwatch.read()
        return "stall" if self._timeout is not None and now - self._last_event > self._timeout else None


class Supervisor:
    """With no `timeout`, a stall is never ended. `fail_fast` is asked about once a second whether to stop the job."""

    def __init__(
        self,
        run_id: str,
        timeout: float | None,
        interrupted: Callable[[], bool],
        fail_fast: Callable[[], bool] | None = None,
        heartbeats: Callable[[], int] = int,
    ) -> None:
        self._run_id, self._interrupted = run_id, interrupted
        self._running: list[Rank] = []
        self._stall_detector = StallDetector(timeout, fail_fast, heartbeats)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, rank: Rank) -> None:
        self._running.append(rank)
        self._stall_detector.journals.append(rank.folder.journal)

    def watch(self, on_progress: Callable[[], None], pause: float = POLL_SECONDS) -> Cause:
        """Return when all ranks have ended or the rest must be stopped, with the reason for stopping them."""
        failed_at = None
        while self._running:
            if self.collect() and failed_at is None:
                failed_at = time.monotonic()
            if self._interrupted():
                return "interrupt"
            if failed_at is None and (cause := self._stall_detector.look(on_progress)):
                return cause
            if failed_at is not None and time.monotonic() - failed_at > GRACE_SECONDS:
                return "peer"
            time.sleep(pause)
        return "itself"

    def stop(self, cause: Cause, frozen_seconds: float = 0.0) -> None:
        """Have the ranks that still run write their stacks, then end them."""
        self.collect()
        suspended = [rank for rank in self._running if is_suspended(rank.process)]
        # Until a rank has made its journal, it has no handler and the signal would end it.
        asked = [rank for rank in self._running if rank not in suspended and size_of(rank.folder.journal)]
        for rank in asked:
            rank.process.send_signal(STACK_SIGNAL)
        deadline = time.monotonic() + _STACK_SECONDS
        while asked and time.monotonic() < deadline:
            asked = [rank for rank in asked if not size_of(rank.folder.stack)]
            time.sleep(2 * POLL_SECONDS)
        stopped_at = time.time()
        # All are frozen before any is killed, so that none lives to blame a lost connection.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in self._running:
                rank.process.send_signal(number)
            if number == signal.SIGSTOP and self._running:
                time.sleep(frozen_seconds)  # for other supervisors to freeze theirs
        deadline = time.monotonic() + process_tree.KILL_SECONDS
        for rank in self._running:
            while (status := rank.process.poll()) is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            status = -signal.SIGKILL if status is None else status
            self._record(rank, "suspended" if cause == "stall" and rank in suspended else cause, status, stopped_at)
        self._running.clear()

    def collect(self) -> bool:
        """Record the ranks that have ended. True if one of them failed."""
        ended = [(rank, status) for rank in self._running if (status := rank.process.poll()) is not None]
        for rank, status in ended:
            self._running.remove(rank)
            self._record(rank, "itself", status, time.time())
        # gloo can abort as a healthy process exits.
        return any(status and not (status == -signal.SIGABRT and has_finished(r.folder.journal)) for r, status in ended)

    def _record(self, rank: Rank, cause: Cause, status: int, at: float) -> None:
        with contextlib.suppress(OSError):  # without the record, the run cannot pass
            ending = Ending(run_id=self._run_id, cause=cause, status=status, time=at)
            write_atomically(rank.folder.ending, encode(ending))


def size_of(path: Path) -> int:
    return found.st_size if (found := stat_shared(path)) else 0


def is_suspended(process: Process) -> bool:
    try:
        return psutil.Process(process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
