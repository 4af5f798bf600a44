"""Elapsed time, excluding time spent suspended."""

import time

_LONGEST_PAUSE_SECONDS = 1.0


class Stopwatch:
    """It skips the time for which this process was suspended, because the ranks were suspended too.

    Slurm suspends whole jobs to share or preempt nodes. The stopwatch must be read several times a second.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._wall, self._work = time.monotonic(), time.process_time()

    def read(self) -> float:
        wall, work = time.monotonic(), time.process_time()
        self._seconds += min(wall - self._wall, work - self._work + _LONGEST_PAUSE_SECONDS)
        self._wall, self._work = wall, work
        return self._seconds
