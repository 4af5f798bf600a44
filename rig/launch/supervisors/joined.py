"""Supervises one rank of an outside launch. The nodes communicate through files in the run's folder."""

import contextlib
import math
import signal
import time
from typing import cast

from rig.errors import Interrupted, UsageError
from rig.launch import interrupts, verdicts
from rig.launch.backend import Backend
from rig.launch.outside import LaunchInfo
from rig.launch.rendezvous import Nodes
from rig.launch.stopwatch import Stopwatch
from rig.launch.supervisors import node
from rig.launch.supervisors.heartbeats import Peers
from rig.launch.supervisors.local import LocalSupervisor
from rig.report.model import Report
from rig.store.folder import read_shared, stat_shared, write_atomically
from rig.store.records import Cause
from rig.store.run import StoredRun

LOST_SECONDS = 30.0  # without a heartbeat, after which a supervisor counts as killed
_LOST_AFTER_STOP_SECONDS = 8.0  # within the 30 s that torchrun and Slurm leave between TERM and KILL
_FROZEN_SECONDS = 0.5


class JoinedSupervisor(LocalSupervisor):
    """On rank 0, `supervise` returns when all ranks have ended.

    While its rank makes progress, it reads nothing of the others: if one is killed, this rank will wait or fail.
    """

    def __init__(self, run: StoredRun, backend: Backend, launch: LaunchInfo, nodes: Nodes) -> None:
        super().__init__(run, backend, judges=launch.rank == 0)
        self.poll_seconds = min(0.25, max(0.03, launch.local_ranks / 500))
        self._launch, self._rank, self._own = launch, launch.rank, run.rank(launch.rank)
        self._peers = Peers(run, nodes.speakers, (rank for rank in range(len(nodes.speakers)) if rank != launch.rank))
        self._stopwatch = Stopwatch()
        self._requested: Cause | None = None
        self._unwritten = False  # a request to stop could not be written
        self._done = False
        self._link = node.NodeLink(run, launch.rank, nodes)

    def supervise(self) -> None:
        super().supervise()
        while not self._rank and self._peers.ranks and not self._unwritten:
            self._update_link()
            self._poll_peers(_LOST_AFTER_STOP_SECONDS)
            time.sleep(self.poll_seconds)

    def start(self) -> None:
        try:
            self._start(self._rank)
        except Interrupted:
            raise
        except (OSError, RuntimeError) as error:
            with contextlib.suppress(OSError):
                self._own.log.write_text(f"{error}\n", encoding="utf-8")
            self._record(self._own, "itself", 1, time.time())
            self._request_stop("peer")

    def poll(self) -> None:
        super().poll()
        self._requested = self._requested or self._link.news.stop
        lost = self._poll_peers(self._silence_limit())
        if not self._requested and (super().has_failure() or lost):
            self._request_stop("peer")
        self._update_link()

    def is_done(self) -> bool:
        return not self.running and (bool(self._rank) or not self._peers.ranks)

    def stop_requested(self) -> Cause | None:
        if self._requested == "fail-fast" and not self._is_interrupted() and not self._writes.may_stop(self.running):
            return None
        if self._requested:
            return None if self._requested == "peer" else self._requested
        leader_lost = self._link.news.leader_silence > self._silence_limit()
        return "interrupt" if leader_lost or self._is_interrupted() else None

    def has_failure(self) -> bool:
        return self._requested == "peer"

    def check_progress(self) -> Cause | None:
        return None if self._rank else super().check_progress()

    def stop(self, cause: Cause) -> None:
        if cause != "itself" and not self._requested:
            self._request_stop(cause)
        if self._launch.ranks > 1:  # for the others to freeze their ranks. Ranks that still train hear of it last
            slowly = cause == "fail-fast" and self.run.plan.nodes > 1
            self.frozen_seconds = _FROZEN_SECONDS + (node.READ_SECONDS if slowly else 0.0)
            self.frozen_seconds += node.urgent_seconds(self.run.plan.nodes)
        super().stop(cause)

    def close(self) -> None:
        super().close()
        if self._rank == 0:
            with contextlib.suppress(OSError):
                self.run.folder.judged(self.run.plan.attempt).touch()
        self._link.finish()
        self._link.close()

    def await_report(self) -> Report:
        """Wait for rank 0's report. If this rank exited first, the launcher might kill rank 0.

        If the job must stop and the request cannot be written, this returns at once, and the launcher stops the rest.
        """
        folder, plan, self._done = self.run.folder, self.run.plan, True
        self._link.finish()
        while not (self._unwritten or (news := self._link.news).judged):
            self._stalls.measure()
            self._update_link()
            if news.leader_silence > (_LOST_AFTER_STOP_SECONDS if news.stop else self._silence_limit()):
                message = f"Rank 0's supervisor was killed, or cannot reach {folder.path}."
                return verdicts.without_verdict(folder, plan, "run.killed", message)
            time.sleep(self.poll_seconds)
        with contextlib.suppress(UsageError):
            if (report := verdicts.stored(folder)).final:
                return report
        return verdicts.without_verdict(folder, plan, "run.evidence-missing", "Rank 0 has stored no verdict.")

    def _is_stalled(self) -> bool:
        """Ranks that wait for a killed node have not stalled."""
        return super()._is_stalled() and self._peers.have_stalled()

    def _may_be_at_limit(self) -> bool:
        return super()._may_be_at_limit() or not self.running

    def _has_timed_out(self) -> bool:
        return self.run.plan.timeout is not None and super()._is_stalled()

    def _is_ending(self) -> bool:
        at_limit = self._backend.has_reached_limit()
        return bool(self._requested or not self.running or at_limit or self._has_timed_out() or self._signalled())

    def _signalled(self) -> bool:
        return interrupts.have_arrived() or self._launch.is_orphaned()

    def _is_interrupted(self) -> bool:
        return self._backend.is_interrupted() or self._launch.is_orphaned()

    def _update_link(self) -> None:
        stalled = super()._is_stalled()
        self._link.update(node.Status(self._is_idle(), stalled, self._is_ending(), self._done, self._requested))

    def _nobody_works(self) -> bool:
        """Whether the timeout has expired, as far as the supervisors that respond can tell."""
        return self._has_timed_out() and not self._done and not self._peers.may_work()

    def _silence_limit(self) -> float:
        """The seconds without a heartbeat after which another supervisor counts as killed."""
        if self._backend.peer_timeout is None or self._nobody_works():
            return LOST_SECONDS
        if self.running:
            return math.inf
        return _LOST_AFTER_STOP_SECONDS if self._is_interrupted() else self._backend.peer_timeout

    def _poll_peers(self, limit: float) -> bool:
        """Note the other ranks that have ended. True if the rest must stop, because a supervisor was killed."""
        peers, nodes, ending = self._peers, self.run.plan.nodes, self._is_ending()
        if self._rank:  # it looks for a stall only while rank 0 is silent
            needed = self._has_timed_out() and self._link.news.leader_silence > _LOST_AFTER_STOP_SECONDS
        else:
            needed = ending or self._is_idle()
        if not needed:
            peers.forget()
            return False
        period = node.urgent_seconds(nodes) if ending else min(5.0, max(node.READ_SECONDS, nodes / 10))
        if not peers.look(self._stopwatch.read(), period) or self._rank:
            return False
        if not self.running:
            peers.drop_finished()
        lost = False
        for rank in [rank for rank in peers.ranks if peers.silence(rank) > limit]:
            del peers.ranks[rank]
            if not stat_shared((folder := self.run.rank(rank)).ending):
                self._record(folder, "itself", -signal.SIGKILL, time.time() - peers.silence(rank))
                lost = True
        return lost and (self._backend.peer_timeout is None or self._nobody_works())

    def _request_stop(self, cause: Cause) -> None:
        """The first request counts."""
        path = self.run.folder.stop(self.run.plan.attempt)
        self._requested = cast(Cause, read_shared(path).decode()) or None
        if self._requested is None:
            self._requested = cause
            try:
                write_atomically(path, cause.encode())
            except OSError:
                self._unwritten = True
        self._update_link()
