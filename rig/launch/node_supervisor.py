"""Supervises one rank of an outside launch. The supervisors communicate through files in the run's folder."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from rig.launch.stopwatch import Stopwatch
from rig.launch.supervisor import GRACE_SECONDS, Process, Rank, StallDetector, Supervisor
from rig.store.folder import RunFolder, encode, read_shared, stat_shared, sync, write_atomically
from rig.store.records import Cause, Ending, Plan

LOST_SECONDS = 30.0  # without a pulse, after which a supervisor counts as killed
_LOST_AFTER_STOP_SECONDS = 8.0  # within the 30 s that torchrun and Slurm leave between TERM and KILL
_PULSE_SECONDS = 0.5
_PULSES_TO_A_SYNC = 2
_FROZEN_SECONDS = 0.5


@dataclass(frozen=True)
class Watched:
    """The ranks are a user's script. A silent supervisor may only have a stalled mount, so that alone ends no rank."""

    heartbeats: Callable[[], int]
    patience: float  # seconds to wait for a silent supervisor, once this rank has ended


class NodeSupervisor:
    def __init__(
        self, folder: RunFolder, plan: Plan, rank: int, interrupted: Callable[[], bool], watched: Watched | None = None
    ) -> None:
        self._folder, self._plan, self._rank, self._interrupted = folder, plan, rank, interrupted
        self._watched = watched
        self._folders = [folder.rank(plan.attempt, each) for each in range(plan.ranks)]
        self._supervisor = Supervisor(plan.run_id, None, interrupted)
        self._heard: dict[int, tuple[int | None, float]] = {}
        self._stopwatch = Stopwatch()
        self._others = set(range(1, plan.ranks)) if rank == 0 else set()  # those that have not ended
        self._unsent: Cause | None = None  # an order to stop that could not be written
        self._pause = min(0.25, max(0.03, plan.ranks / 500))

    @contextlib.contextmanager
    def pulsing(self) -> Iterator[None]:
        own, done = self._folders[self._rank], threading.Event()

        def touch() -> None:
            with contextlib.suppress(OSError):
                own.pulse.touch()

        def beat() -> None:
            for number in itertools.count():
                if done.wait(_PULSE_SECONDS):
                    return
                touch()
                if self._plan.nodes > 1 and not number % _PULSES_TO_A_SYNC:
                    sync(own.journal)

        with contextlib.suppress(OSError):
            own.path.mkdir(parents=True, exist_ok=True)
        touch()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(OSError):
                own.pulse.rename(own.done)

    def supervise(self, start: Callable[[], Process], fail_fast: Callable[[], bool] | None) -> None:
        """Return when this rank has ended; on rank 0, when all have."""
        cause: Cause = "interrupt"
        try:
            cause = self._watch(fail_fast) if self._start(start) else "peer"
        finally:
            if cause != "itself":
                self._order(cause)
            self._supervisor.stop(cause, _FROZEN_SECONDS if self._plan.ranks > 1 else 0.0)
        while self._others and not self._unsent:
            self._survey(_LOST_AFTER_STOP_SECONDS)
            time.sleep(self._pause)

    def await_verdict(self) -> bool:
        """On the other ranks, whose exit would make the launcher end rank 0. False if rank 0 is silent.

        If the job must stop and the others cannot be told, this returns at once, and the launcher stops them.
        """
        judged = self._folder.judged(self._plan.attempt)
        while not (self._unsent or stat_shared(judged) or stat_shared(self._folders[0].done)):
            if self._silence(0) > (_LOST_AFTER_STOP_SECONDS if self._ordered() else self._patience(stalled=False)):
                return False
            time.sleep(self._pause)
        return True

    def _start(self, start: Callable[[], Process]) -> bool:
        own = self._folders[self._rank]
        try:
            self._supervisor.add(Rank(start(), own))
        except (OSError, RuntimeError) as error:
            with contextlib.suppress(OSError):
                own.log.write_text(f"{error}\n", encoding="utf-8")
            self._record(self._rank, 1, time.time())
            return False
        return True

    def _watch(self, fail_fast: Callable[[], bool] | None) -> Cause:
        heartbeats = self._watched.heartbeats if self._watched else int
        stall_detector = StallDetector(self._plan.timeout, None if self._rank else fail_fast, heartbeats)
        stall_detector.journals += [folder.journal for folder in self._folders if self._plan.timeout]
        failed_at, cause = None, None
        while True:
            patience = self._patience(stalled=cause == "stall")
            # Ranks on other nodes may still train when this one has ended.
            if self._supervisor.collect() or (self._survey(patience) and (cause == "stall" or not self._watched)):
                self._order("peer")
            if not (self._supervisor.busy or self._others):
                return "itself"
            if (ordered := self._ordered()) == "peer":
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > GRACE_SECONDS:
                    return "peer"
            elif ordered:
                return ordered
            elif self._interrupted() or (self._rank and self._silence(0) > patience):
                return "interrupt"
            elif self._rank:  # it looks for a stall only in place of a silent rank 0
                cause = stall_detector.look(lambda: None) if self._silence(0) > _LOST_AFTER_STOP_SECONDS else None
            elif cause := stall_detector.look(lambda: None):
                # Ranks that wait for a node that was killed have not stalled.
                doubtful = any(self._silence(rank) > 2 * _PULSE_SECONDS for rank in self._others)
                if cause != "stall" or not doubtful:
                    return cause
            time.sleep(self._pause)

    def _patience(self, stalled: bool) -> float:
        """The silence after which another supervisor counts as killed."""
        if self._watched is None or stalled:
            return LOST_SECONDS
        if self._supervisor.busy:
            return math.inf
        return _LOST_AFTER_STOP_SECONDS if self._interrupted() else self._watched.patience

    def _survey(self, patience: float) -> bool:
        """Note the other ranks that have ended. True if one's supervisor has vanished, and its rank with it."""
        vanished = False
        for rank in list(self._others):
            if stat_shared(self._folders[rank].done):
                self._others.remove(rank)
            elif (silence := self._silence(rank)) > patience:
                self._others.remove(rank)
                if not stat_shared(self._folders[rank].ending):
                    self._record(rank, -signal.SIGKILL, time.time() - silence)
                    vanished = True
        return vanished

    def _silence(self, rank: int) -> float:
        """By this node's clock, since clocks differ."""
        found, now = stat_shared(self._folders[rank].pulse), self._stopwatch.read()
        pulse = found.st_mtime_ns if found else None
        if rank not in self._heard or self._heard[rank][0] != pulse:
            self._heard[rank] = pulse, now
        return now - self._heard[rank][1]

    def _ordered(self) -> Cause | None:
        return cast(Cause, read_shared(self._folder.stop(self._plan.attempt)).decode()) or self._unsent

    def _order(self, cause: Cause) -> None:
        if self._ordered() is None:
            try:
                write_atomically(self._folder.stop(self._plan.attempt), cause.encode())
            except OSError:
                self._unsent = cause

    def _record(self, rank: int, status: int, at: float) -> None:
        with contextlib.suppress(OSError):
            self._folders[rank].path.mkdir(exist_ok=True)
            ending = Ending(run_id=self._plan.run_id, cause="itself", status=status, time=at)
            write_atomically(self._folders[rank].ending, encode(ending))
