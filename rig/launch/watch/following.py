"""Follows a script that is its own one rank, or starts its ranks itself, as `mp.spawn` and Lightning do."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from rig.checks import judge
from rig.launch import verdicts
from rig.launch.supervisor import GRACE_SECONDS, Process, Rank, StallDetector, Supervisor
from rig.launch.watch.live_judge import LiveJudge
from rig.launch.watch.processes import Descendant
from rig.report.model import Report
from rig.store.folder import RankFolder, RunFolder, encode, read_shared, write_atomically
from rig.store.records import Cause, Plan
from rig.store.run import StoredRun

POLL_SECONDS = 0.05  # the supervisor shares its cores with the training
_TERMINATED = (-signal.SIGTERM, -signal.SIGKILL)


class Following:
    """Each launch of ranks is an attempt. The stored plan describes the latest."""

    def __init__(self, first: Process, folder: RunFolder, plan: Plan, on_rank: Callable[[Rank], None]) -> None:
        self._first, self._folder, self._base, self._on_rank = first, folder, plan, on_rank
        self._known: set[RankFolder] = set()
        self._problem = ""
        self._script = folder.script(plan.attempt)
        self._launches: list[Plan] = []
        self._supervisor = Supervisor(plan.run_id, None, lambda: False)

    def run(self, interrupted: Callable[[], bool], live_judge: LiveJudge) -> Report:
        """Return the stored report, when all processes have ended."""
        self._supervisor.add(Rank(self._first, self._script))
        stall_detector = StallDetector(
            self._base.timeout,
            lambda: live_judge(self._folder, (self._launches or [self._base])[-1]),
            live_judge.inbox.heartbeats,
        )
        stall_detector.journals.append(self._script.journal)
        cause: Cause = "interrupt"
        try:
            cause = self._watch(stall_detector, interrupted)
        finally:
            self._supervisor.stop(cause)
        plan = self._launches[-1] if self._launches else self._conclude_alone()
        if problem := live_judge.inbox.close() or self._problem:
            # A whole launch may be missing. Without this record, `rig report` cannot pass the others either.
            with contextlib.suppress(OSError):
                self._script.ending.unlink()
        return verdicts.conclude(self._folder, judge.judge(StoredRun(self._folder, plan)), problem)

    def _watch(self, stall_detector: StallDetector, interrupted: Callable[[], bool]) -> Cause:
        failed_at = None
        while True:
            self._supervisor.collect()
            self._discover(stall_detector)
            if not self._supervisor.busy:
                return "itself"
            if interrupted():
                return "interrupt"
            # What becomes of a failed rank's peers is up to the script, as long as it lives.
            if self._first.poll():
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > GRACE_SECONDS:
                    return "peer"
            elif cause := stall_detector.look(lambda: None):
                return cause
            time.sleep(POLL_SECONDS)

    def _discover(self, stall_detector: StallDetector) -> None:
        with contextlib.suppress(OSError):
            for attempt in itertools.count(self._base.attempt + len(self._launches)):
                ranks = int(str(self._folder.ranks(attempt).readlink()))
                self._launches.append(self._store(replace(self._base, attempt=attempt, ranks=ranks, world_size=ranks)))
        for folder in (each for launch in self._launches for each in self._of(launch) if each not in self._known):
            if pid := read_shared(folder.process):
                self._known.add(folder)
                self._supervisor.add(rank := Rank(Descendant(folder, int(pid), self._first), folder))
                self._on_rank(rank)
                stall_detector.journals.append(folder.journal)

    def _conclude_alone(self) -> Plan:
        try:
            self._script.path.rename(self._folder.rank(self._base.attempt, 0).path)
        except OSError as error:
            self._problem = error.strerror or str(error)
        return self._store(replace(self._base, ranks=1, world_size=1))

    def _store(self, plan: Plan) -> Plan:
        self._write(self._folder.plan, plan)
        return plan

    def _write(self, path: Path, record: object) -> None:
        """On a full disk the ranks must still be followed and judged."""
        try:
            write_atomically(path, encode(record))
        except OSError as error:
            self._problem = error.strerror or str(error)

    def _of(self, launch: Plan) -> list[RankFolder]:
        return [self._folder.rank(launch.attempt, rank) for rank in range(launch.ranks)]
