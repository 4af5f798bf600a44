"""Measures how long a job has made no progress, and reports a stall that no timeout will end."""

import math
import queue
import threading
from collections.abc import Callable

from rig.checks import judge
from rig.launch import notices
from rig.launch.stopwatch import Stopwatch
from rig.store.reader import has_finished
from rig.store.records import Plan
from rig.store.run import StoredRun
from rig.text import printable


def stall_seconds(plan: Plan) -> float:
    """The time without progress after which a job is ended, or else reported."""
    if plan.timeout is not None:
        return plan.timeout
    # The margin lets each rank's idle.json cover the whole of `warn_after`.
    return math.inf if plan.warn_after is None else plan.warn_after * 1.1 + 1


class StallDetector:
    def __init__(self, progress: Callable[[], object], limit: float = 0.0) -> None:
        """`progress` changes as long as the job does. It is read more rarely if only a long `limit` matters."""
        self._progress, self._stopwatch = progress, Stopwatch()
        self._period = min(1.0, max(0.1, limit / 50))
        self._latest: object = None
        self._measured = self._changed = -math.inf
        self.seconds = 0.0

    def measure(self) -> float:
        """Seconds since the last progress. Call it several times a second."""
        if (now := self._stopwatch.read()) - self._measured >= self._period:
            if (progress := self._progress()) != self._latest or self._measured == -math.inf:
                self._latest, self._changed = progress, now
            self._measured, self.seconds = now, now - self._changed
        return self.seconds


class StallReporter:
    """It judges on a thread: that can take minutes, in which the ranks must be supervised."""

    def __init__(self) -> None:
        self._changes: queue.SimpleQueue[tuple[StoredRun, bool] | None] | None = None
        self._stalled = self._closed = False

    def update(self, run: StoredRun, stalled: bool) -> None:
        if run.plan.ranks and stalled != self._stalled:
            if self._changes is None:
                self._changes = queue.SimpleQueue()
                threading.Thread(target=self._report, args=(self._changes.get,), daemon=True).start()
            self._stalled = stalled
            self._changes.put((run, stalled))

    def close(self) -> None:
        self._closed = True
        if self._changes is not None:
            self._changes.put(None)

    def _report(self, next_change: Callable[[], tuple[StoredRun, bool] | None]) -> None:
        reported = False
        for run, stalled in iter(next_change, None):
            if reported:
                self._say("the stall has passed.")
            # If the ranks have finished, the script that started them has other work.
            if reported := stalled and not all(has_finished(each.journal) for each in run.ranks()):
                stalls = (each.message for each in judge.judge(run).findings if each.code == "run.stall")
                message = next(stalls, "No rank has a new event.")
                self._say(f"{message}\nThe job goes on. With --timeout, a stall ends it.")

    def _say(self, message: str) -> None:
        if not self._closed:
            notices.say(printable(message))
