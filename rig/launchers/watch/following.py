"""Follows a script that is its own one rank, or starts its ranks itself, as `mp.spawn` and Lightning do."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from rig.checks import judge
from rig.checks.exceptions import lost_peer
from rig.journal.events import Crashed
from rig.journal.folder import RankFolder, RunFolder, encode, read_shared, write_atomically
from rig.journal.reader import Journal
from rig.journal.records import Cause, Ending, Plan
from rig.launchers import verdicts
from rig.launchers.supervisor import GRACE_SECONDS, Process, Rank, StallDetector, Supervisor
from rig.launchers.verdicts import read_ending
from rig.launchers.watch.live_judge import LiveJudge
from rig.launchers.watch.processes import Descendant
from rig.report.model import Report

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
        plan = self._conclude() if self._launches else self._conclude_alone()
        if problem := live_judge.inbox.close() or self._problem:
            # A whole launch may be missing. Without this record, `rig report` cannot pass the others either.
            with contextlib.suppress(OSError):
                self._script.ending.unlink()
        return verdicts.conclude(self._folder, plan, verdicts.judged(self._folder, plan), problem)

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
                self._keep_reports(self._launches[-1:])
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

    def _conclude(self) -> Plan:
        for launch in self._launches:
            self._excuse_peers(launch)
        while len(self._launches) > 1 and self._only_evaluated(self._launches[-1]):
            self._launches.pop()
        *earlier, last = self._launches
        self._keep_reports(earlier)
        own, ranks = read_ending(self._script), self._endings(last).values()
        if own is None:
            self._problem = self._problem or "the record of the script's end is missing"
        elif own.status and not any(each.status for each in ranks):
            self._write(self._of(last)[0].ending, replace(own, parent=True))
        return self._store(last)

    def _excuse_peers(self, launch: Plan) -> None:
        """`mp.spawn` and Lightning kill the other ranks when one fails. A signal to the script ends all."""
        endings, first = self._endings(launch), read_ending(self._script)
        unaided = {folder: each.status for folder, each in endings.items() if each.status not in _TERMINATED}
        # If they all only lost a peer, then a killed rank came first.
        journals = (Journal(f.journal, launch.run_id, rank) for rank, f in enumerate(self._of(launch)) if f in unaided)
        failed = any(unaided.values()) and not all(map(_lost_a_peer, journals))
        for folder, ending in endings.items():
            if ending.cause == "itself" and ending.status in _TERMINATED:
                if failed:
                    self._write(folder.ending, replace(ending, cause="peer"))
                elif first is not None and -first.status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                    self._write(folder.ending, replace(ending, status=first.status))

    def _only_evaluated(self, launch: Plan) -> bool:
        report = judge.judge(self._folder, launch, launch.attempt)
        codes = {each.code for each in report.findings if each.severity != "note"}
        return codes == {"run.nothing-compared"} and not report.losses

    def _keep_reports(self, launches: list[Plan]) -> None:
        for launch in launches:
            report = judge.judge(self._folder, launch, launch.attempt)
            self._write(self._folder.earlier_report(launch.attempt), report)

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

    def _endings(self, launch: Plan) -> dict[RankFolder, Ending]:
        return {folder: ending for folder in self._of(launch) if (ending := read_ending(folder))}


def _lost_a_peer(journal: Journal) -> bool:
    return any(isinstance(event, Crashed) and lost_peer(event) for event in journal)
