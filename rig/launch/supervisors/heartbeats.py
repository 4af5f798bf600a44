"""The files by which the supervisors of an outside launch show that they work, and that their ranks have stalled.

A heartbeat is only touched and renamed. Neither needs space, so both work on a full disk.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from rig.store.folder import stat_shared
from rig.store.run import StoredRun

BEAT_SECONDS = 2.0
_LATE_SECONDS = 2 * BEAT_SECONDS  # some file systems keep times in whole seconds
_STALLED = ".stalled"


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._working = self._path = path
        self._last, self._ended, self._lock = -math.inf, False, threading.Lock()

    def beat(self, stalled: bool, now: float, period: float) -> None:
        """Touch the file if that is due, or if `stalled` has changed."""
        path = self._working.with_suffix(_STALLED) if stalled else self._working
        if path != self._path or now - self._last >= period:
            self._last = now
            with self._lock, contextlib.suppress(OSError):
                if self._ended:
                    return
                if path != self._path:
                    earlier, self._path = self._path, path
                    with contextlib.suppress(FileNotFoundError):
                        earlier.rename(path)
                path.touch()

    def end(self, path: Path) -> None:
        """Give the file its last name. Any thread may call this."""
        with self._lock, contextlib.suppress(OSError):
            if not self._ended:
                self._ended = True
                self._path.rename(path)


class _Observed:
    """One heartbeat as a reader has seen it. The nodes' clocks differ, so only the reader's is used."""

    def __init__(self, path: Path, since: float) -> None:
        self._paths = [path, path.with_suffix(_STALLED)]
        self._found = self._find()
        self.changed_at = since
        self.stalled = False  # known only once it has changed

    def look(self, now: float) -> None:
        if (found := self._find()) not in (None, self._found):
            self._found, self.changed_at, self.stalled = found, now, self._paths[0].suffix == _STALLED

    def _find(self) -> tuple[Path, int] | None:
        for _ in self._paths:
            if found := stat_shared(self._paths[0]):
                return self._paths[0], found.st_mtime_ns
            self._paths.reverse()
        return None


class Peers:
    """Follows the supervisors of some ranks by their nodes' heartbeats. It reads a rank's own only if that is late."""

    def __init__(self, run: StoredRun, speakers: Sequence[int], ranks: Iterable[int]) -> None:
        self._run, self._speakers = run, speakers
        self.ranks = dict.fromkeys(ranks)
        """Those that are not known to have finished."""
        self._nodes: dict[int, _Observed] = {}
        self._singles: dict[int, _Observed] = {}
        self._looked = -math.inf

    def look(self, now: float, period: float) -> bool:
        """False if the last look was less than `period` seconds ago."""
        if now - self._looked < period:
            return False
        self._looked, folder, attempt = now, self._run.folder, self._run.plan.attempt
        for speaker in {self._speakers[rank] for rank in self.ranks}:
            _observe(self._nodes, speaker, folder.node(attempt, speaker), now, now)
        for rank in list(self.ranks):
            if now - (since := self._nodes[self._speakers[rank]].changed_at) <= _LATE_SECONDS:
                self._singles.pop(rank, None)
            elif stat_shared((own := self._run.rank(rank)).done):
                del self.ranks[rank]
            else:
                _observe(self._singles, rank, own.heartbeat, now, since)
        return True

    def forget(self) -> None:
        """Call it when the looks stop. A change between two looks that are far apart says nothing about the present."""
        self._nodes.clear()
        self._singles.clear()
        self._looked = -math.inf

    def drop_finished(self) -> None:
        """Up to the first that has not finished, so the cost of waiting does not grow with the ranks."""
        for rank in list(self.ranks):
            if not stat_shared(self._run.rank(rank).done):
                return
            del self.ranks[rank]

    def silence(self, rank: int) -> float:
        """Seconds without a heartbeat, at the last look."""
        return self._looked - latest.changed_at if (latest := self._latest(rank)) else 0.0

    def have_stalled(self) -> bool:
        """Whether all respond, and say that they have stalled."""
        return all(self._says(rank) == "stalled" for rank in self.ranks)

    def may_work(self) -> bool:
        """Whether one responds, and does not say that it has stalled."""
        return any(self._says(rank) == "working" for rank in self.ranks)

    def _says(self, rank: int) -> str:
        if self.silence(rank) > _LATE_SECONDS:
            return "nothing"
        return "stalled" if (latest := self._latest(rank)) and latest.stalled else "working"

    def _latest(self, rank: int) -> _Observed | None:
        return self._singles.get(rank) or self._nodes.get(self._speakers[rank])


def _observe(known: dict[int, _Observed], key: int, path: Path, now: float, since: float) -> None:
    if key in known:
        known[key].look(now)
    else:
        known[key] = _Observed(path, since)
