"""One supervisor of several, each with a rank of its own. They speak through files in the run's folder."""

import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import cast

from rig.journal.folder import RunFolder, encode, read_shared, write_atomically
from rig.journal.records import Cause, Ending, Plan
from rig.launchers.stopwatch import Stopwatch
from rig.launchers.supervisor import GRACE_SECONDS, Lookout, Process, Rank, Supervisor

LOST_SECONDS = 30.0  # without a pulse, after which a supervisor counts as killed
_LOST_AFTER_STOP_SECONDS = 8.0  # within the 30 s that torchrun and Slurm leave between TERM and KILL
_PULSE_SECONDS = 0.5
_FROZEN_SECONDS = 0.5


class Crew:
    def __init__(self, folder: RunFolder, plan: Plan, rank: int, interrupted: Callable[[], bool]) -> None:
        self._folder, self._plan, self._rank, self._interrupted = folder, plan, rank, interrupted
        self._folders = [folder.rank(plan.attempt, each) for each in range(plan.ranks)]
        self._supervisor = Supervisor(plan.run_id, None, interrupted)
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._stopwatch = Stopwatch()
        self._others = set(range(1, plan.ranks)) if rank == 0 else set()  # those that have not ended
        self._pause = min(0.25, max(0.03, plan.ranks / 500))

    @contextlib.contextmanager
    def pulsing(self) -> Iterator[None]:
        own, done = self._folders[self._rank], threading.Event()
        own.path.mkdir(parents=True, exist_ok=True)

        def beat() -> None:
            for number in itertools.count():
                with contextlib.suppress(OSError):
                    write_atomically(own.pulse, str(number).encode())
                if done.wait(_PULSE_SECONDS):
                    return

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            own.pulse.unlink(missing_ok=True)

    def supervise(self, start: Callable[[], Process], fail_fast: Callable[[], bool] | None) -> None:
        """Return when this rank has ended; on rank 0, when all have."""
        cause: Cause = "interrupt"
        try:
            cause = self._watch(fail_fast) if self._start(start) else "peer"
        finally:
            if cause != "itself":
                self._order(cause)
            self._supervisor.stop(cause, _FROZEN_SECONDS if self._plan.ranks > 1 else 0.0)
        while self._others:
            self._survey(_LOST_AFTER_STOP_SECONDS)
            time.sleep(self._pause)

    def await_verdict(self) -> bool:
        """On the other ranks, whose exit would make the launcher end rank 0. False if rank 0 is gone."""
        judged = self._folder.judged(self._plan.attempt)
        while not read_shared(judged):
            if self._silence(0) > (_LOST_AFTER_STOP_SECONDS if self._ordered() else LOST_SECONDS):
                return False
            time.sleep(self._pause)
        return True

    def _start(self, start: Callable[[], Process]) -> bool:
        own = self._folders[self._rank]
        try:
            self._supervisor.add(Rank(start(), own))
        except (OSError, RuntimeError) as error:
            own.log.write_text(f"{error}\n", encoding="utf-8")
            self._record(self._rank, 1, time.time())
            return False
        return True

    def _watch(self, fail_fast: Callable[[], bool] | None) -> Cause:
        lookout = Lookout(self._plan.timeout, fail_fast)
        lookout.journals += [folder.journal for folder in self._folders]
        failed_at = None
        while True:
            if self._supervisor.collect() or self._survey(LOST_SECONDS):
                self._order("peer")
            if not (self._supervisor.busy or self._others):
                return "itself"
            if (ordered := self._ordered()) == "peer":
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > GRACE_SECONDS:
                    return "peer"
            elif ordered:
                return ordered
            elif self._interrupted() or (self._rank and self._silence(0) > LOST_SECONDS):
                return "interrupt"
            elif self._rank == 0 and (cause := lookout.look(lambda: None)):
                # Ranks that wait for a node that was killed have not stalled.
                doubtful = any(self._silence(rank) > 2 * _PULSE_SECONDS for rank in self._others)
                if cause != "stall" or not doubtful:
                    return cause
            time.sleep(self._pause)

    def _survey(self, patience: float) -> bool:
        """Note the other ranks that have ended. True if one's supervisor has vanished, and its rank with it."""
        vanished = False
        for rank in list(self._others):
            if read_shared(self._folders[rank].ending):
                self._others.remove(rank)
            elif (silence := self._silence(rank)) > patience:
                self._others.remove(rank)
                self._record(rank, -signal.SIGKILL, time.time() - silence)
                vanished = True
        return vanished

    def _silence(self, rank: int) -> float:
        """By this node's clock, since clocks differ."""
        pulse, now = read_shared(self._folders[rank].pulse), self._stopwatch.read()
        if rank not in self._heard or self._heard[rank][0] != pulse:
            self._heard[rank] = pulse, now
        return now - self._heard[rank][1]

    def _ordered(self) -> Cause | None:
        return cast(Cause, read_shared(self._folder.stop(self._plan.attempt)).decode()) or None

    def _order(self, cause: Cause) -> None:
        if self._ordered() is None:
            with contextlib.suppress(OSError):
                write_atomically(self._folder.stop(self._plan.attempt), cause.encode())

    def _record(self, rank: int, status: int, at: float) -> None:
        with contextlib.suppress(OSError):
            self._folders[rank].path.mkdir(exist_ok=True)
            ending = Ending(run_id=self._plan.run_id, cause="itself", status=status, time=at)
            write_atomically(self._folders[rank].ending, encode(ending))
