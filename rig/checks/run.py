"""Did every rank run to its end? If not: which failed first, and where was each?"""

import signal
from collections import defaultdict

from msgspec.structs import replace

from rig.checks import policy
from rig.checks.check import Check
from rig.checks.clocks import Clocks
from rig.checks.exceptions import interrupted, judge_crash, lost_peer, quote, timed_out
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.positions import RankExit, RankPositions
from rig.checks.ranks import RankState
from rig.report.wording import numbered
from rig.store.events import Approximated, Caught, Crashed, OutOfRange, Unchecked, Unwatched
from rig.store.reader import Step
from rig.store.records import Ending, Plan

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
_FAILURES = (
    *("run.raised", "run.crash", "run.not-emulated", "run.died"),
    *("run.killed", "run.stall", "run.collective-mismatch"),
)


class RunCheck(Check):
    family = "run"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], log: FindingLog) -> None:
        super().__init__(plan, ranks, log)
        self._clocks = Clocks(ranks)

    def see(self, step: Step) -> None:
        self._clocks.see(step)
        for rank, bad in step.of(OutOfRange):
            message = f"The id {bad.id} is outside {bad.name}, whose rows are 0 to {bad.rows - 1}."
            self.found(RawFinding("gradient.id-out-of-range", message, bad.name, where=bad.where), rank, bad)
        for rank, unwatched in step.of(Unwatched):
            self.found(
                RawFinding("run.not-checked", unwatched.what, case="If training escaped the hooks"), rank, unwatched
            )
        for rank, caught in step.of(Caught):
            if self.ranks[rank].crash:  # it ended a thread
                continue
            message = (
                f"The script caught an exception from its training loop, and no update followed.\n{quote(caught.error)}"
            )
            self.found(RawFinding("run.ended-early", message, where=caught.error.where), rank, caught)
        for rank, rough in step.of(Approximated):
            self.found(RawFinding("run.approximated", f"{rough.what}: {rough.reason}"), rank, rough)
            self.skip(f"{rough.what} as CUDA runs it", "it was approximated")
        for rank, unchecked in step.of(Unchecked):
            self.log.skip(unchecked.family, unchecked.what, unchecked.reason)
            if unchecked.rig_failed or unchecked.whole:
                self.log.incomplete_families.add(unchecked.family)
            if unchecked.rig_failed:
                self.found(
                    RawFinding("run.rig-failed", f"While reading {unchecked.what}, {unchecked.reason}"), rank, unchecked
                )

    def conclude(self, exits: dict[int, RankExit]) -> None:
        """Judge how the ranks ended."""
        self._exits, self._where = exits, RankPositions(self.ranks, exits, self._clocks)
        crashes = [
            (rank, replace(state.crash, time=self._clocks.common(rank, state.crash.time)))
            for rank, state in self.ranks.items()
            if state.crash
        ]
        crashes.sort(key=lambda each: each[1].time)
        for rank, crash in crashes:
            self._judge_crash(rank, crash)
        for rank, left in exits.items():
            self._judge_ending(rank, left, missed=any(lost_peer(crash) for _, crash in crashes))
        stopped_on_purpose = self._judge_stop()
        cause = min(self.log.find(*_FAILURES), key=lambda raw: raw.time, default=None)
        for rank, crash in crashes:
            if lost_peer(crash) and not stopped_on_purpose:
                self._lost_peer(rank, crash, cause)
        self._judge_standstill()
        # A rank that was stopped because of another is short of its end, but for a known reason.
        accounted_for = cause or stopped_on_purpose or self.log.first("run.peer-lost")
        for rank, left in exits.items():
            whole = accounted_for or self.ranks[rank].finished
            if problem := left.problem or (None if whole else "its journal has no end"):
                raw = RawFinding("run.evidence-missing", f"Rank {rank}: {problem}.", ranks=[rank])
                raw.cause = self.log.first("run.killed", "run.evidence-missing")
                self.log.add(raw)
            elif left.ending is not None:
                self.count()

    def _judge_crash(self, rank: int, crash: Crashed) -> None:
        if interrupted(crash):
            message = f"The run was interrupted ({quote(crash.errors[0])})."
            self._killed(RawFinding("run.killed", message, ranks=[rank], step=self.ranks[rank].step, time=crash.time))
        elif timed_out(crash):
            self._timed_out(crash.time)
        elif not lost_peer(crash):
            judge_crash(rank, self.ranks, crash, self.log)

    def _judge_ending(self, rank: int, left: RankExit, missed: bool) -> None:
        state, ending = self.ranks[rank], left.ending
        if ending is None or ending.cause != "itself" or state.crash or (state.finished and ending.status == 0):
            return
        how = f"exited with status {ending.status}" if ending.status >= 0 else f"got {_signal_name(-ending.status)}"
        who = "The script's first process" if ending.parent else f"Rank {rank}"
        raw = RawFinding("run.died", f"{who} {how} {self._where.position(rank)}.", ranks=[rank], step=state.step)
        raw.time, raw.where = self._clocks.common(rank, ending.time), left.place
        if -ending.status in _FROM_OUTSIDE:
            raw.code = "run.killed"
            self._killed(raw)
            return
        if state.started is None:
            raw.code = "run.rig-failed"
        elif left.problem or (ending.status == 0 and not missed):
            return  # unless a peer missed it, a rank that left quietly looks like a journal that lost its end
        elif ending.status == -signal.SIGABRT and state.finished:
            raw.code = "run.aborted-at-exit"
        elif _aborted_by_native_thread(ending, left) and self._waited_too_long(rank, ending):
            self._timed_out(raw.time)
            return
        elif _aborted_by_native_thread(ending, left) and _waits_in_gloo(state, left):
            raw.code, raw.message = "run.collective-mismatch", f"{raw.message}\n{self._where.describe()}"
        elif ending.status < 0:
            raw.cause = self.log.first("gradient.invalid-sparse", "gradient.id-out-of-range")
        if left.last_output:
            raw.message += f"\nIts last output: {left.last_output}"
        self.log.add(raw, key=str(rank))

    def _waited_too_long(self, rank: int, ending: Ending) -> bool:
        """NCCL's watchdog ends a collective that has timed out by an exception on its own thread, and so by SIGABRT."""
        if (pending := self._exits[rank].pending) is None:
            return False
        if pending.backend == "nccl":  # it also aborts when the device fails
            return pending.deadline is not None and ending.time >= pending.deadline
        # gloo aborts over a peer's message, which takes a peer in a collective.
        peers = [(self.ranks[peer].crash, left) for peer, left in self._exits.items() if peer != rank]
        return bool(peers) and not any(crash or left.in_collective for crash, left in peers)

    def _timed_out(self, time: float) -> None:
        if not self.log.first("run.stall"):
            self._stall("The process group's own timeout ended a stall.", list(self.ranks), time)

    def _judge_stop(self) -> bool:
        """The ranks that the supervisor ended. True if that was for an error that is on record."""
        stopped: dict[str, list[int]] = defaultdict(list)
        time = 0.0
        for rank, left in self._exits.items():
            if left.ending is not None and left.ending.cause not in ("itself", "peer"):
                stopped[left.ending.cause].append(rank)
                time = self._clocks.common(rank, left.ending.time)
        if ranks := stopped["interrupt"] or stopped["suspended"]:
            suspended = f"{numbered('Rank', ranks)} stood suspended, as by SIGSTOP."
            message = "The run was interrupted." if stopped["interrupt"] else suspended
            raw = RawFinding("run.killed", f"{message}\n{self._where.describe()}", ranks=ranks, time=time)
            raw.step, raw.where = self.ranks[ranks[0]].step, self._exits[ranks[0]].place
            self.log.add(raw)
        elif ranks := stopped["stall"]:
            self._stall(f"No rank had a new event for {self.plan.timeout:g} s.", ranks, time)
        elif stopped["fail-fast"]:
            self.skip("the rest of the run", "it was stopped at the first error")
            return policy.has_error(self.plan, self.log.raw_findings)
        return False

    def _judge_standstill(self) -> None:
        """A stall that nothing has ended may yet pass, and one that a user or Slurm cut short might have."""
        seconds, patience = self._where.standstill(), self.plan.warn_after
        ranks = [rank for rank, left in self._exits.items() if left.idle and not self.ranks[rank].finished]
        crashed = any(state.crash and not interrupted(state.crash) for state in self.ranks.values())
        if ranks and patience and seconds >= patience and not (crashed or self.log.first("run.stall")):
            self._stall(f"No rank had a new event for {seconds:.0f} s.", ranks, 0.0).severity = "warning"

    def _killed(self, raw: RawFinding) -> None:
        raw.cause = self.log.first("run.killed")
        self.log.add(raw, key=str(raw.ranks))

    def _stall(self, message: str, stalled: list[int], time: float) -> RawFinding:
        ranks = self._where.holding_up(stalled)
        raw = RawFinding("run.stall", f"{message}\n{self._where.describe()}", ranks=ranks, time=time)
        raw.step, raw.where = self.ranks[ranks[0]].step, self._exits[ranks[0]].place
        return self.log.add(raw)

    def _lost_peer(self, rank: int, crash: Crashed, cause: RawFinding | None) -> None:
        alone = f"A rank left a collective that others had entered.\n{self._where.describe()}"
        raw = RawFinding("run.peer-lost", quote(crash.errors[0]) if cause else alone, ranks=[rank], cause=cause)
        raw.step, raw.time, raw.severity = self.ranks[rank].step, crash.time, cause.level if cause else None
        raw.where = crash.errors[0].where
        kept = self.log.add(raw, key="any")
        kept.ranks = sorted({*kept.ranks, rank})


def _aborted_by_native_thread(ending: Ending, left: RankExit) -> bool:
    return ending.status == -signal.SIGABRT and "Current thread 0x" not in left.stack


def _waits_in_gloo(state: RankState, left: RankExit) -> bool:
    """gloo aborts when it receives more bytes than its collective expects. Virtual GPUs run NCCL on gloo."""
    backend = left.pending.backend if left.pending and left.pending.backend else state.backend
    return backend is not None and (backend != "nccl" or state.emulated) and left.in_collective


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
