"""Supervises a run whose ranks this process starts."""

from rig.launch.backend import Backend
from rig.launch.processes import Rank
from rig.launch.stalls import StallDetector
from rig.launch.step_limit import LimitMonitor
from rig.launch.supervisors.base import Supervisor
from rig.store.folder import RankFolder
from rig.store.records import Cause
from rig.store.run import StoredRun


class LocalSupervisor(Supervisor[Rank]):
    def __init__(self, run: StoredRun, backend: Backend) -> None:
        super().__init__(run.plan.run_id)
        self.run, self._backend, self.poll_seconds = run, backend, backend.poll_seconds
        self._stall_detector = StallDetector(backend.heartbeats)
        self._limit = LimitMonitor(run.plan.warn_after or 0.0) if run.plan.max_steps else None
        self._folders: list[RankFolder] = run.ranks()  # those whose journals show progress

    def supervise(self) -> None:
        """Start the ranks, and return when all have ended."""
        cause: Cause = "interrupt"
        try:
            self.start()
            cause = self.watch()
        finally:
            self.stop(cause)

    def start(self) -> None:
        for rank, folder in enumerate(self._folders):
            self.ranks.append(Rank(self._backend.start(self.run, rank, folder), folder))

    def stop_requested(self) -> Cause | None:
        return "interrupt" if self._backend.is_interrupted() else None

    def check_progress(self) -> Cause | None:
        if self._backend.monitor(self.run):
            return "fail-fast"
        if self._limit is not None and self._limit.is_reached(self._rank_folders()):
            return "max-steps" if self._limit.may_stop() else None
        return "stall" if self._is_stalled() else None

    def storage_problem(self) -> str:
        return self._backend.close()

    def close(self) -> None:
        """Called once the report has been stored and shown."""

    def _rank_folders(self) -> list[RankFolder]:
        return self._folders

    def _is_stalled(self) -> bool:
        timeout = self.run.plan.timeout
        return timeout is not None and self._stall_detector.idle_seconds(self._folders) > timeout
