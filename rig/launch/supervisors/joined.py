"""Supervises one rank of an outside launch. The supervisors communicate through files in the run's folder."""

import contextlib
import itertools
import math
import signal
import threading
import time
from typing import cast

from rig.errors import Interrupted, UsageError
from rig.launch import verdicts
from rig.launch.backend import Backend
from rig.launch.outside import LaunchInfo
from rig.launch.processes import Rank
from rig.launch.stopwatch import Stopwatch
from rig.launch.supervisors.local import LocalSupervisor
from rig.report.model import Report
from rig.store.folder import read_shared, stat_shared, sync, write_atomically
from rig.store.records import Cause
from rig.store.run import StoredRun

LOST_SECONDS = 30.0  # without a heartbeat, after which a supervisor counts as killed
_LOST_AFTER_STOP_SECONDS = 8.0  # within the 30 s that torchrun and Slurm leave between TERM and KILL
_HEARTBEAT_SECONDS = 0.5


class JoinedSupervisor(LocalSupervisor):
    """On rank 0, `supervise` returns when all ranks have ended."""

    def __init__(self, run: StoredRun, backend: Backend, launch: LaunchInfo) -> None:
        super().__init__(run, backend)
        self.poll_seconds = min(0.25, max(0.03, launch.ranks / 500))
        self.frozen_seconds = 0.5 if launch.ranks > 1 else 0.0  # for the other supervisors to freeze their ranks
        self._launch, self._rank, self._own = launch, launch.rank, run.rank(launch.rank)
        self._peers = set() if launch.rank else set(range(1, launch.ranks))  # those that have not ended
        self._heartbeats: dict[int, tuple[int | None, float]] = {}
        self._stopwatch = Stopwatch()
        self._requested: Cause | None = None
        self._unwritten: Cause | None = None  # a request to stop that could not be written
        self._stalled = False
        self._closed = threading.Event()
        with contextlib.suppress(OSError):
            self._own.path.mkdir(parents=True, exist_ok=True)
            self._own.heartbeat.touch()
        self._thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._thread.start()

    def supervise(self) -> None:
        super().supervise()
        while self._peers and not self._unwritten:
            self._poll_peers(_LOST_AFTER_STOP_SECONDS)
            time.sleep(self.poll_seconds)

    def start(self) -> None:
        try:
            self.ranks.append(Rank(self._backend.start(self.run, self._rank, self._own), self._own))
        except Interrupted:
            raise
        except (OSError, RuntimeError) as error:
            with contextlib.suppress(OSError):
                self._own.log.write_text(f"{error}\n", encoding="utf-8")
            self._record(self._own, "itself", 1, time.time())
            self._request_stop("peer")

    def poll(self) -> None:
        super().poll()
        lost = self._poll_peers(self._silence_limit(self._stalled))
        if super().has_failure() or (lost and (self._stalled or self._backend.peer_timeout is None)):
            self._request_stop("peer")
        self._requested = self._read_request()

    def is_done(self) -> bool:
        return not (self.running or self._peers)

    def stop_requested(self) -> Cause | None:
        if self._requested:
            return None if self._requested == "peer" else self._requested
        leader_lost = self._rank and self._silence(0) > self._silence_limit(self._stalled)
        return "interrupt" if leader_lost or self._is_interrupted() else None

    def has_failure(self) -> bool:
        return self._requested == "peer"

    def check_progress(self) -> Cause | None:
        if self._rank:  # it looks for a stall only while rank 0 is silent
            self._stalled = self._silence(0) > _LOST_AFTER_STOP_SECONDS and self._is_stalled()
            return None
        self._stalled = (cause := super().check_progress()) == "stall"
        # Ranks that wait for a killed node have not stalled.
        if self._stalled and any(self._silence(rank) > 2 * _HEARTBEAT_SECONDS for rank in self._peers):
            return None
        return cause

    def stop(self, cause: Cause) -> None:
        if cause != "itself":
            self._request_stop(cause)
        super().stop(cause)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._rank == 0:
            with contextlib.suppress(OSError):
                self.run.folder.judged(self.run.plan.attempt).touch()
        with contextlib.suppress(OSError):
            self._own.heartbeat.rename(self._own.done)

    def await_report(self) -> Report:
        """Wait for rank 0's report. If this rank exited first, the launcher might kill rank 0.

        If the job must stop and the request cannot be written, this returns at once, and the launcher stops the rest.
        """
        self.close()
        folder, plan = self.run.folder, self.run.plan
        while not (self._unwritten or stat_shared(folder.judged(plan.attempt)) or stat_shared(self._folders[0].done)):
            if self._silence(0) > (_LOST_AFTER_STOP_SECONDS if self._read_request() else self._silence_limit(False)):
                message = f"Rank 0's supervisor was killed, or cannot reach {folder.path}."
                return verdicts.without_verdict(folder, plan, "run.killed", message)
            time.sleep(self.poll_seconds)
        with contextlib.suppress(UsageError):
            if (report := verdicts.stored(folder)).final:
                return report
        return verdicts.without_verdict(folder, plan, "run.evidence-missing", "Rank 0 has stored no verdict.")

    def _send_heartbeats(self) -> None:
        for syncs in itertools.cycle((True, False)):
            if self._closed.wait(_HEARTBEAT_SECONDS):
                return
            with contextlib.suppress(OSError):
                self._own.heartbeat.touch()
            if syncs and self.run.plan.nodes > 1:
                sync(self._own.journal)

    def _is_interrupted(self) -> bool:
        return self._backend.is_interrupted() or self._launch.is_orphaned()

    def _silence_limit(self, stalled: bool) -> float:
        """The seconds without a heartbeat after which another supervisor counts as killed."""
        if self._backend.peer_timeout is None or stalled:
            return LOST_SECONDS
        if self.running:
            return math.inf
        return _LOST_AFTER_STOP_SECONDS if self._is_interrupted() else self._backend.peer_timeout

    def _poll_peers(self, limit: float) -> bool:
        """Note the other ranks that have ended. True if a supervisor was killed together with its rank."""
        lost = False
        for rank in list(self._peers):
            if stat_shared((folder := self._folders[rank]).done):
                self._peers.remove(rank)
            elif (silence := self._silence(rank)) > limit:
                self._peers.remove(rank)
                if not stat_shared(folder.ending):
                    self._record(folder, "itself", -signal.SIGKILL, time.time() - silence)
                    lost = True
        return lost

    def _silence(self, rank: int) -> float:
        """Seconds since that supervisor's last heartbeat. The nodes' clocks differ, so only this one is used."""
        found, now = stat_shared(self._folders[rank].heartbeat), self._stopwatch.read()
        modified = found.st_mtime_ns if found else None
        if rank not in self._heartbeats or self._heartbeats[rank][0] != modified:
            self._heartbeats[rank] = modified, now
        return now - self._heartbeats[rank][1]

    def _read_request(self) -> Cause | None:
        return cast(Cause, read_shared(self.run.folder.stop(self.run.plan.attempt)).decode()) or self._unwritten

    def _request_stop(self, cause: Cause) -> None:
        if self._read_request() is None:
            try:
                write_atomically(self.run.folder.stop(self.run.plan.attempt), cause.encode())
            except OSError:
                self._unwritten = cause
