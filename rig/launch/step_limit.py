"""`--max-steps` in the supervisor: decides when the ranks can be killed without harm."""

from collections.abc import Sequence

from rig.checks.positions import read_idle
from rig.launch import notices
from rig.launch.stopwatch import Stopwatch
from rig.rank.script.step_limit import has_its_steps
from rig.store.events import Idle
from rig.store.folder import RankFolder, stat_shared


class LimitMonitor:
    def __init__(self, patience: float) -> None:
        """A rank that does not pause is given `patience` seconds, since it may be saving a checkpoint."""
        self._patience, self._stopwatch = patience, Stopwatch()
        self._reached_at: float | None = None
        self._running: list[RankFolder] = []
        self._first_idle: dict[RankFolder, Idle | None] = {}

    def is_reached(self, ranks: Sequence[RankFolder]) -> bool:
        """Whether some rank waits to be stopped, and no rank has steps left to make."""
        now = self._stopwatch.read()
        if all(has_its_steps(each) or stat_shared(each.ending) for each in ranks):
            self._running = [each for each in ranks if not stat_shared(each.ending)]
            if any(stat_shared(each.reached) for each in self._running):
                self._reached_at = now if self._reached_at is None else self._reached_at
                return True
        self._reached_at, self._first_idle = None, {}
        return False

    def may_stop(self) -> bool:
        """Call it when `is_reached` is true."""
        if not (busy := [each for each in self._running if not (stat_shared(each.paused) or self._is_blocked(each))]):
            return True
        if self._reached_at is None or self._stopwatch.read() - self._reached_at <= self._patience:
            return False
        names = ", ".join(each.path.name for each in busy)
        notices.say(f"--max-steps: {names} did not pause in {self._patience:g} s. A file may be left half written.")
        return True

    def _is_blocked(self, rank: RankFolder) -> bool:
        """Whether it waits in a collective for a rank that has paused. The first record may be out of date."""
        idle = read_idle(rank)
        return idle != self._first_idle.setdefault(rank, idle) and idle is not None and idle.waited > 0
