"""Measures how long a job has made no progress."""

from collections.abc import Callable, Iterable

from rig.launch.stopwatch import Stopwatch
from rig.store.folder import RankFolder, size_shared

_MEASURE_SECONDS = 0.1


class StallDetector:
    def __init__(self, heartbeats: Callable[[], int] = int) -> None:
        """`heartbeats` counts the progress that no journal shows."""
        self._heartbeats, self._stopwatch = heartbeats, Stopwatch()
        self._written = -1
        self._measured = self._changed = -_MEASURE_SECONDS

    def idle_seconds(self, ranks: Iterable[RankFolder]) -> float:
        """Seconds since any rank's journal last grew. Call it several times a second."""
        if (now := self._stopwatch.read()) - self._measured >= _MEASURE_SECONDS:
            self._measured = now
            size = sum(size_shared(each.journal) + size_shared(each.reached) for each in ranks) + self._heartbeats()
            if size != self._written:
                self._written, self._changed = size, now
        return self._measured - self._changed
