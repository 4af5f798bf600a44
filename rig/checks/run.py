"""Checks that every rank ran to its end. If one did not, says which rank failed first, and where each one was."""

import math
import signal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from msgspec import structs

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.clocks import Clocks
from rig.checks.exceptions import explain_crash, interrupted, lost_peer, quote, timed_out
from rig.checks.findings import Count, Inconclusive, RawFinding, Skip
from rig.checks.gradient import malformed
from rig.checks.positions import RankExit, RankPositions
from rig.checks.ranks import RankState
from rig.checks.updates import PairedStep
from rig.report.wording import count, numbered
from rig.store.events import Approximated, Caught, Crashed, Unchecked, Unwatched
from rig.store.records import Ending

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
_NO_FAILURES = ("run.rig-failed", "run.aborted-at-exit")  # no peer loses its connection because of these
_CORRUPT_MEMORY = ("gradient.invalid-sparse", "gradient.id-out-of-range")


class RunCheck(JournalCheck):
    family = "run"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._clocks, self._exits, self._stalled = Clocks(self.ranks), context.exits, False
        self._positions = RankPositions(self.ranks, self._exits, self._clocks)
        self._faults: dict[str, RawFinding] = {}  # the first of each code that may explain a later crash

    def see(self, step: PairedStep) -> Outputs:
        self._clocks.see(step)
        if step.missing is not None:
            yield from self._missing(step.missing)
        for rank, event, raw in malformed(step):
            self._faults.setdefault(raw.code, self.at(rank, event, raw))
        for rank, unwatched in step.of(Unwatched):
            raw = RawFinding("run.not-checked", unwatched.what, case="If training escaped the hooks")
            yield self.at(rank, unwatched, raw)
        for rank, caught in step.of(Caught):
            if not self.ranks[rank].crash:  # if it did, the exception ended a thread
                message = "The script caught an exception from its training loop, and no update followed."
                raw = RawFinding("run.ended-early", f"{message}\n{quote(caught.error)}", where=caught.error.where)
                yield self.at(rank, caught, raw)
        for rank, rough in step.of(Approximated):
            yield self.at(rank, rough, RawFinding("run.approximated", f"{rough.what}: {rough.reason}"))
            yield Skip(f"{rough.what} as CUDA runs it", "it was approximated")
        for rank, gap in step.of(Unchecked):
            yield Skip(gap.what, gap.reason, gap.family)
            if gap.rig_failed or gap.whole:
                yield Inconclusive(gap.family)
            if gap.rig_failed:
                yield self.at(rank, gap, RawFinding("run.rig-failed", f"While reading {gap.what}, {gap.reason}"))

    def _missing(self, steps: range) -> Outputs:
        what = f"steps {steps.start:,} to {max(steps.start, steps.stop - 1):,}"
        message = f"Records were deleted before they were judged, first those of {what}. Judging went on after them."
        yield RawFinding(
            "run.evidence-missing", message, step=steps.start, case="If records were deleted", subject="gap"
        )
        for family in ("placement", "gradient", "reduction", "step", "data"):
            yield from (Skip("some steps", "their records were deleted", family), Inconclusive(family))

    def finish(self) -> Outputs:
        if any(state.stopped for state in self.ranks.values()):
            steps = count(self.plan.max_steps or 0, "step")
            yield Skip("later steps", f"the script was stopped after {steps}", first=True)
        yield from (found := [*self._failures(), *self._short_of_limit()])
        failures = (raw for raw in found if raw.code.startswith("run.") and raw.code not in _NO_FAILURES)
        first = min(failures, key=lambda raw: raw.time, default=None)
        # After a fail-fast stop, lost peers and unfinished journals are expected, provided that there is an error.
        causes = {end.ending.cause for end in self._exits.values() if end.ending}
        if fail_fast := causes - {"itself", "peer"} == {"fail-fast"}:
            yield Skip("the rest of the run", "it was stopped at the first error")
        if lost := {rank: crash for rank, crash in self._crashes.items() if lost_peer(crash)}:
            yield replace(self._lost_peers(lost, first), unless_error=fail_fast)
        yield from self._unended_stall()
        for rank, end in self._exits.items():
            if end.problem:
                yield RawFinding("run.evidence-missing", f"Rank {rank}: {end.problem}.", ranks=[rank])
                continue
            if unexplained := not (first or lost or self.ranks[rank].finished):
                message = f"Rank {rank}: its journal has no end."
                yield RawFinding("run.evidence-missing", message, ranks=[rank], unless_error=fail_fast)
            yield Count(end.ending is not None and (fail_fast or not unexplained))

    @cached_property
    def _crashes(self) -> dict[int, Crashed]:
        """By rank, the earliest first, on rank 0's clock."""
        crashes = {rank: state.crash for rank, state in self.ranks.items() if state.crash}
        times = {rank: self._clocks.common(rank, crash.time) for rank, crash in crashes.items()}
        return {rank: structs.replace(crashes[rank], time=times[rank]) for rank in sorted(times, key=times.__getitem__)}

    def _failures(self) -> Iterator[RawFinding]:
        for rank, crash in self._crashes.items():
            if interrupted(crash):
                message, step = f"The run was interrupted ({quote(crash.errors[0])}).", self.ranks[rank].step
                yield RawFinding("run.killed", message, ranks=[rank], step=step, time=crash.time, subject=str(rank))
            elif timed_out(crash):
                yield from self._timed_out(crash.time)
            elif not lost_peer(crash):
                for raw in explain_crash(rank, self.ranks, crash, self._faults):
                    yield raw
                    self._faults.setdefault(raw.code, raw)
        missed = any(map(lost_peer, self._crashes.values()))
        for rank, end in self._exits.items():
            yield from self._died(rank, end, missed)
        yield from self._stopped()

    def _short_of_limit(self) -> Iterator[RawFinding]:
        """Some ranks were stopped by --max-steps, and others did not complete their steps."""
        limit, stopped = self.plan.max_steps or 0, [rank for rank, state in self.ranks.items() if state.stopped]
        if not stopped:
            return
        # Inside Join, a rank may run out of data.
        if short := [rank for rank, s in self.ranks.items() if s.finished and not s.joined and _steps(s) < limit]:
            message = (
                f"{numbered('Rank', short)} made fewer than {count(limit, 'step')}, and the others were stopped there. "
                "Run the script with a higher --max-steps, or without it."
            )
            yield RawFinding("run.not-checked", message, ranks=short, time=math.inf, subject="fewer steps")
        endings = {
            rank: ending for rank in stopped if (ending := self._exits[rank].ending) and ending.cause == "itself"
        }
        if not self.context.finished and (failed := [rank for rank, ending in endings.items() if ending.status]):
            message = f"{numbered('Rank', failed)} failed after {count(limit, 'step')}, before the others had theirs."
            time = min(self._clocks.common(rank, endings[rank].time) for rank in failed)
            yield RawFinding("run.not-checked", message, ranks=failed, time=time, subject="failed later")

    def _died(self, rank: int, end: RankExit, missed: bool) -> Iterator[RawFinding]:
        """A process that ended by itself, without an exception. `missed`: some rank lost a peer."""
        state, ending = self.ranks[rank], end.ending
        if ending is None or ending.cause != "itself" or state.crash or (state.finished and ending.status == 0):
            return
        if state.stopped and not ending.parent:
            return
        how = f"exited with status {ending.status}" if ending.status >= 0 else f"got {_signal_name(-ending.status)}"
        who = "The script's first process" if ending.parent else f"Rank {rank}"
        code, message, cause = "run.died", f"{who} {how} {self._positions.position(rank)}.", None
        time = self._clocks.common(rank, ending.time)
        if -ending.status in _FROM_OUTSIDE:
            code = "run.killed"
        elif state.started is None:
            code = "run.rig-failed"
        elif end.problem or (ending.status == 0 and not missed):
            return  # unless a peer missed it, a quiet exit looks the same as a truncated journal
        elif ending.status == -signal.SIGABRT and state.finished:
            code = "run.aborted-at-exit"
        elif _aborted_by_native_thread(ending, end) and self._waited_too_long(rank, ending):
            yield from self._timed_out(time)
            return
        elif _aborted_by_native_thread(ending, end) and _waits_in_gloo(state, end):
            code, message = "run.collective-mismatch", f"{message}\n{self._positions.describe()}"
        elif ending.status < 0:
            cause = next((raw for raw in self._faults.values() if raw.code in _CORRUPT_MEMORY), None)
        if end.last_output and code != "run.killed":
            message += f"\nIts last output: {end.last_output}"
        yield RawFinding(code, message, None, [rank], state.step, time, end.place, subject=str(rank), cause=cause)

    def _waited_too_long(self, rank: int, ending: Ending) -> bool:
        """When a collective times out, NCCL's watchdog throws on its own thread, which ends in SIGABRT."""
        if (pending := self._exits[rank].pending) is None:
            return False
        if pending.backend == "nccl":  # it also aborts when the device fails
            return pending.deadline is not None and ending.time >= pending.deadline
        # gloo also aborts on a peer's unexpected message, but only if that peer is in a collective.
        peers = [(self.ranks[peer].crash, end) for peer, end in self._exits.items() if peer != rank]
        return bool(peers) and not any(crash or end.in_collective for crash, end in peers)

    def _timed_out(self, time: float) -> Iterator[RawFinding]:
        if not self._stalled:
            yield self._stall("The process group's own timeout ended a stall.", list(self.ranks), time)

    def _stopped(self) -> Iterator[RawFinding]:
        """The ranks that the supervisor ended."""
        stopped: dict[str, list[int]] = defaultdict(list)
        time = 0.0
        for rank, end in self._exits.items():
            if end.ending is not None and end.ending.cause not in ("itself", "peer"):
                stopped[end.ending.cause].append(rank)
                time = self._clocks.common(rank, end.ending.time)
        if ranks := stopped["interrupt"] or stopped["suspended"]:
            suspended = f"{numbered('Rank', ranks)} stayed suspended, for example by SIGSTOP."
            message = "The run was interrupted." if stopped["interrupt"] else suspended
            yield self._with_positions("run.killed", message, ranks, time)
        elif ranks := stopped["stall"]:
            yield self._stall(f"No rank had a new event for {self.plan.timeout:g} s.", ranks, time)

    def _unended_stall(self) -> Iterator[RawFinding]:
        """A stall that no timeout ended is only a warning, since the ranks might have gone on."""
        seconds, limit = self._positions.idle_seconds(), self.plan.warn_after
        ranks = [rank for rank, end in self._exits.items() if end.idle and not self.ranks[rank].finished]
        if ranks and limit and seconds >= limit and not self._stalled and all(map(interrupted, self._crashes.values())):
            yield replace(self._stall(f"No rank had a new event for {seconds:.0f} s.", ranks, 0.0), severity="warning")

    def _stall(self, message: str, stalled: list[int], time: float) -> RawFinding:
        self._stalled = True
        return self._with_positions("run.stall", message, self._positions.waited_for(stalled), time)

    def _with_positions(self, code: str, message: str, ranks: list[int], time: float) -> RawFinding:
        message, step = f"{message}\n{self._positions.describe()}", self.ranks[ranks[0]].step
        return RawFinding(code, message, None, ranks, step, time, self._exits[ranks[0]].place, independent=True)

    def _lost_peers(self, lost: dict[int, Crashed], cause: RawFinding | None) -> RawFinding:
        rank, crash = next(iter(lost.items()))
        error, step = crash.errors[0], self.ranks[rank].step
        alone = f"A rank left a collective that others had entered.\n{self._positions.describe()}"
        raw = RawFinding("run.peer-lost", alone, None, list(lost), step, crash.time, error.where)
        return replace(raw, message=quote(error), severity=cause.level, cause=cause) if cause else raw


def _steps(state: RankState) -> int:
    """A stopped rank's journal ends in its last step, also where that step was not checked."""
    return state.step + 1 if state.stopped and state.step is not None else state.trained


def _aborted_by_native_thread(ending: Ending, end: RankExit) -> bool:
    return ending.status == -signal.SIGABRT and "Current thread 0x" not in end.stack


def _waits_in_gloo(state: RankState, end: RankExit) -> bool:
    """gloo aborts when it receives more bytes than its collective expects. Virtual GPUs run NCCL on gloo."""
    backend = end.pending.backend if end.pending and end.pending.backend else state.backend
    return backend is not None and (backend != "nccl" or state.emulated) and end.in_collective


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
