"""Follows a script that is its own one rank, or starts its ranks itself, as `mp.spawn` and Lightning do."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from rig.checks import judge
from rig.checks.exceptions import lost_peer
from rig.journal.events import Crashed
from rig.journal.folder import RankFolder, RunFolder, encode, read_shared, write_atomically
from rig.journal.reader import Journal
from rig.journal.records import Cause, Ending, Plan
from rig.launchers.supervisor import GRACE_SECONDS, Lookout, Process, Rank, Supervisor
from rig.launchers.verdicts import read_ending
from rig.launchers.watch.processes import Descendant
from rig.report.codes import CODES

POLL_SECONDS = 0.05  # the supervisor shares its cores with the training
_TERMINATED = (-signal.SIGTERM, -signal.SIGKILL)


class Following:
    """Each launch of ranks is an attempt. The stored plan describes the latest."""

    def __init__(self, first: Process, folder: RunFolder, plan: Plan, folders: list[RankFolder]) -> None:
        """The ranks' folders are added to `folders` as they appear."""
        self._first, self._folder, self._base, self._folders = first, folder, plan, folders
        self._script = folder.script(plan.attempt)
        self._launches: list[Plan] = []
        self._supervisor = Supervisor(plan.run_id, None, lambda: False)

    def run(self, interrupted: Callable[[], bool], vigil: Callable[[RunFolder, Plan], bool]) -> Plan:
        """Return, when all processes have ended, the plan of the attempt to judge."""
        self._supervisor.add(Rank(self._first, self._script))
        lookout = Lookout(self._base.timeout, lambda: vigil(self._folder, (self._launches or [self._base])[-1]))
        lookout.journals += [self._script.journal, self._script.pulse]
        cause: Cause = "interrupt"
        try:
            cause = self._watch(lookout, interrupted)
        finally:
            self._supervisor.stop(cause)
        if not self._launches:
            self._script.path.rename(self._folder.rank(self._base.attempt, 0).path)
            return self._store(replace(self._base, ranks=1, world_size=1))
        return self._conclude()

    def _watch(self, lookout: Lookout, interrupted: Callable[[], bool]) -> Cause:
        failed_at = None
        while True:
            self._supervisor.collect()
            self._discover(lookout)
            if not self._supervisor.busy:
                return "itself"
            if interrupted():
                return "interrupt"
            # What becomes of a failed rank's peers is up to the script, as long as it lives.
            if self._first.poll():
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > GRACE_SECONDS:
                    return "peer"
            elif cause := lookout.look(lambda: None):
                return cause
            time.sleep(POLL_SECONDS)

    def _discover(self, lookout: Lookout) -> None:
        with contextlib.suppress(OSError):
            for attempt in itertools.count(self._base.attempt + len(self._launches)):
                ranks = int(str(self._folder.ranks(attempt).readlink()))
                self._keep_reports(self._launches[-1:])
                self._launches.append(self._store(replace(self._base, attempt=attempt, ranks=ranks, world_size=ranks)))
        known = set(self._folders)
        for folder in (each for launch in self._launches for each in self._of(launch) if each not in known):
            if pid := read_shared(folder.process):
                self._folders.append(folder)
                self._supervisor.add(Rank(Descendant(folder, int(pid), self._first), folder))
                lookout.journals.append(folder.journal)

    def _conclude(self) -> Plan:
        for launch in self._launches:
            self._excuse_peers(launch)
        while len(self._launches) > 1 and self._only_evaluated(self._launches[-1]):
            self._launches.pop()
        *earlier, last = self._launches
        self._keep_reports(earlier)
        own, ranks = read_ending(self._script), self._endings(last).values()
        if own is not None and own.status and not any(each.status for each in ranks):
            write_atomically(self._of(last)[0].ending, encode(replace(own, parent=True)))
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
                    write_atomically(folder.ending, encode(replace(ending, cause="peer")))
                elif first is not None and -first.status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                    write_atomically(folder.ending, encode(replace(ending, status=first.status)))

    def _only_evaluated(self, launch: Plan) -> bool:
        findings = judge.judge(self._folder, launch, launch.attempt).findings
        weighty = {each.code for each in findings if each.severity == "error" or CODES[each.code].no_verdict}
        return weighty == {"run.nothing-compared"}

    def _keep_reports(self, launches: list[Plan]) -> None:
        for launch in launches:
            report = judge.judge(self._folder, launch, launch.attempt)
            write_atomically(self._folder.earlier_report(launch.attempt), encode(report))

    def _store(self, plan: Plan) -> Plan:
        with contextlib.suppress(OSError):  # on a full disk the ranks must still be followed and judged
            write_atomically(self._folder.plan, encode(plan))
        return plan

    def _of(self, launch: Plan) -> list[RankFolder]:
        return [self._folder.rank(launch.attempt, rank) for rank in range(launch.ranks)]

    def _endings(self, launch: Plan) -> dict[RankFolder, Ending]:
        return {folder: ending for folder in self._of(launch) if (ending := read_ending(folder))}


def _lost_a_peer(journal: Journal) -> bool:
    return any(isinstance(event, Crashed) and lost_peer(event) for event in journal)
