"""Supervises a run whose ranks this process starts."""

from rig.launch import notices
from rig.launch.backend import Backend
from rig.launch.live_judge import LiveJudge
from rig.launch.open_writes import WriteMonitor
from rig.launch.presence import Presence
from rig.launch.processes import Rank
from rig.launch.spool import Spool
from rig.launch.stalls import StallDetector, StallReporter, stall_seconds
from rig.launch.step_limit import LimitMonitor
from rig.launch.supervisors.base import Supervisor
from rig.rank.spec import idle_seconds
from rig.store.folder import RankFolder
from rig.store.records import Cause, Ending
from rig.store.run import StoredRun


class LocalSupervisor(Supervisor[Rank]):
    def __init__(self, run: StoredRun, backend: Backend, judges: bool = True) -> None:
        super().__init__(run.plan.run_id)
        self.run, self._backend, self.poll_seconds = run, backend, backend.poll_seconds
        self._spool = Spool(run, backend.launch.local_ranks if backend.launch else 0)
        self._stall_seconds = stall_seconds(run.plan)
        self._stalls = StallDetector(lambda: (self._spool.progress(), backend.heartbeats()), self._stall_seconds)
        self._stall_reporter = StallReporter()
        self._sees_progress = True
        self._live_judge = LiveJudge(backend)
        self._presence = Presence(run.folder) if judges else None
        self._limit = LimitMonitor(run.plan.warn_after or 0.0) if run.plan.max_steps else None
        self._writes = WriteMonitor(run.plan.warn_after or 0.0, self._spool.path)
        self._folders: list[RankFolder] = run.ranks()

    def supervise(self) -> None:
        """Start the ranks, and return when all have ended."""
        cause: Cause = "interrupt"
        try:
            self.start()
            cause = self.watch()
        finally:
            self.stop(cause)

    def start(self) -> None:
        for rank in range(len(self._folders)):
            self._start(rank)

    def poll(self) -> None:
        super().poll()
        earlier = self._stalls.seconds
        if self._stalls.measure() > self._stall_seconds >= earlier:
            self._check_spool()
        self._spool.is_idle = self._is_idle()

    def stop_requested(self) -> Cause | None:
        return "interrupt" if self._backend.is_interrupted() else None

    def check_progress(self) -> Cause | None:
        self._backend.monitor()
        if self._live_judge.must_stop(self.run):
            return "fail-fast" if self._writes.may_stop(self.running) else None
        if self._limit is not None and self._may_be_at_limit() and self._limit.is_reached(self._rank_folders()):
            return "max-steps" if self._limit.may_stop() else None
        if self.run.plan.timeout is None:
            self._stall_reporter.update(self.run, self._is_stalled())
        elif self._is_stalled():
            return "stall"
        return None

    def settle(self) -> str:
        """End all that writes evidence. Returns why some could not be stored, or ""."""
        self._stall_reporter.close()
        self._live_judge.close()
        problem = self._backend.close()
        return self._spool.close() or problem

    def close(self) -> None:
        """Called once the report has been stored and shown."""
        self._spool.close()
        self._live_judge.close()
        if self._presence is not None:
            self._presence.close()

    def _check_spool(self) -> None:
        """At the start of a stall. Only a script's ranks have another way to show progress."""
        if not self._backend.heartbeats() and self._spool.hides_progress():
            self._sees_progress = False
            notices.say("the spool is full, or was deleted. The job goes on without a timeout, and cannot pass.")

    def _start(self, rank: int) -> None:
        self._spool.add(folder := self._folders[rank], rank)
        self.ranks.append(Rank(self._backend.start(self.run, rank, folder, self._spool.path), folder))

    def _record(self, folder: RankFolder, cause: Cause, status: int, at: float) -> Ending:
        self._spool.finish(folder)  # so that a journal is complete once its rank's ending is there
        return super()._record(folder, cause, status, at)

    def _rank_folders(self) -> list[RankFolder]:
        return self._folders

    def _may_be_at_limit(self) -> bool:
        """Whether the ranks' folders are worth reading."""
        return self._backend.has_reached_limit() or self._is_idle()

    def _is_idle(self) -> bool:
        return self._stalls.seconds > idle_seconds(self.run.plan)

    def _is_stalled(self) -> bool:
        return self._sees_progress and self._stalls.seconds > self._stall_seconds
