"""Runs outside the ranks: detects exits, stops the remaining ranks, and records how each ended."""

import contextlib
import signal
import time
from typing import Generic, TypeVar

from rig.launch import process_tree
from rig.launch.processes import POLL_SECONDS, Rank, is_suspended
from rig.store.folder import STACK_SIGNAL, RankFolder, encode, size_shared, stat_shared, write_atomically
from rig.store.reader import has_finished
from rig.store.records import Cause, Ending

GRACE_SECONDS = 1.0  # for the peers of a failed rank to record their own errors
_STACK_SECONDS = 2.0


R = TypeVar("R", bound=Rank)


class Supervisor(Generic[R]):
    poll_seconds = POLL_SECONDS
    grace_seconds = GRACE_SECONDS
    frozen_seconds = 0.0  # between SIGSTOP and SIGKILL

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.ranks: list[R] = []

    @property
    def running(self) -> list[R]:
        return [rank for rank in self.ranks if rank.ending is None]

    def watch(self) -> Cause:
        """Return "itself" when there is nothing more to wait for, and otherwise the reason to stop the ranks."""
        failed_at = None
        while True:
            self.poll()
            if self.is_done():
                return "itself"
            if cause := self.stop_requested():
                return cause
            if self.has_failure():
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > self.grace_seconds:
                    return "peer"
            elif cause := self.check_progress():
                return cause
            time.sleep(self.poll_seconds)

    def poll(self) -> None:
        for rank in self.running:
            if (status := rank.process.poll()) is not None:
                rank.ending = self._record(rank.folder, "itself", status, time.time())

    def is_done(self) -> bool:
        return not self.running

    def stop_requested(self) -> Cause | None:
        return None

    def has_failure(self) -> bool:
        failed = ((rank, rank.ending.status) for rank in self.ranks if rank.ending and rank.ending.status)
        failed = ((rank, status) for rank, status in failed if not stat_shared(rank.folder.reached))  # --max-steps
        # gloo can abort as a healthy process exits.
        return any(status != -signal.SIGABRT or not has_finished(rank.folder.journal) for rank, status in failed)

    def check_progress(self) -> Cause | None:
        """A reason to stop ranks of which none has failed."""
        return None

    def stop(self, cause: Cause) -> None:
        """Make the ranks that still run write their stacks, then kill them."""
        self.poll()
        if not (running := self.running):
            return
        suspended = [rank for rank in running if is_suspended(rank.process)]
        at_limit = cause == "max-steps"
        workers = process_tree.descendants(rank.process.pid for rank in running if at_limit)
        try:
            if not at_limit:  # a script may have its own handler for the signal, which saves a checkpoint
                _dump_stacks([rank for rank in running if rank not in suspended])
        finally:
            stopped_at = time.time()
            # Freeze all before killing any, so that no rank reports a lost connection.
            for rank in running:
                rank.process.send_signal(signal.SIGSTOP)
            process_tree.send_signal(workers, signal.SIGSTOP)
            time.sleep(self.frozen_seconds)
            for rank in running:
                rank.process.send_signal(signal.SIGKILL)
            process_tree.send_signal(workers, signal.SIGKILL)
        deadline = time.monotonic() + process_tree.KILL_SECONDS
        for rank in running:
            while (status := rank.process.poll()) is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            own: Cause = "suspended" if cause == "stall" and rank in suspended else cause
            rank.ending = self._record(rank.folder, own, -signal.SIGKILL if status is None else status, stopped_at)

    def _record(self, folder: RankFolder, cause: Cause, status: int, at: float) -> Ending:
        ending = Ending(run_id=self._run_id, cause=cause, status=status, time=at)
        with contextlib.suppress(OSError):  # without the record, the run cannot pass
            folder.path.mkdir(exist_ok=True)
            write_atomically(folder.ending, encode(ending))
        return ending


def _dump_stacks(ranks: list[Rank]) -> None:
    # Until a rank has made the file, it has no handler and the signal would kill it.
    waiting = [rank for rank in ranks if stat_shared(rank.folder.stack)]
    for rank in waiting:
        rank.process.send_signal(STACK_SIGNAL)
    deadline = time.monotonic() + _STACK_SECONDS
    while waiting and time.monotonic() < deadline:
        waiting = [rank for rank in waiting if not size_shared(rank.folder.stack) and rank.process.poll() is None]
        time.sleep(2 * POLL_SECONDS)
