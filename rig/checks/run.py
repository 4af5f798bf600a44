"""Did every rank run to its end? If not: which failed first, and where was each?"""

import signal
from collections import defaultdict

from rig.checks import policy
from rig.checks.check import Check
from rig.checks.exceptions import interrupted, judge_crash, lost_peer, quote, timed_out
from rig.checks.ledger import Draft
from rig.checks.whereabouts import Remains, Whereabouts
from rig.journal.events import Approximated, Crashed, Unchecked
from rig.journal.reader import Step
from rig.report.wording import numbered

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
_FAILURES = (
    *("run.raised", "run.crash", "run.not-emulated", "run.died"),
    *("run.killed", "run.stall", "run.collective-mismatch"),
)


class RunCheck(Check):
    family = "run"

    def see(self, step: Step) -> None:
        for rank, rough in step.of(Approximated):
            self.found(Draft("run.approximated", f"{rough.what}: {rough.reason}"), rank, rough)
            self.skip(f"{rough.what} as CUDA runs it", "it was approximated")
        for rank, unchecked in step.of(Unchecked):
            self.ledger.skip(unchecked.family, unchecked.what, unchecked.reason)
            if unchecked.rig_failed:
                self.ledger.spoilt.add(unchecked.family)
                self.found(
                    Draft("run.rig-failed", f"While reading {unchecked.what}, {unchecked.reason}"), rank, unchecked
                )

    def conclude(self, remains: dict[int, Remains]) -> None:
        """Judge how the ranks ended."""
        self._remains, self._where = remains, Whereabouts(self.ranks, remains)
        crashed = sorted((state.crash.time, rank) for rank, state in self.ranks.items() if state.crash)
        crashes = [(rank, crash) for _, rank in crashed if (crash := self.ranks[rank].crash)]
        for rank, crash in crashes:
            self._judge_crash(rank, crash)
        for rank, left in remains.items():
            self._judge_ending(rank, left, missed=any(lost_peer(crash) for _, crash in crashes))
        stopped_on_purpose = self._judge_stop()
        cause = min(self.ledger.find(*_FAILURES), key=lambda draft: draft.time, default=None)
        for rank, crash in crashes:
            if lost_peer(crash) and not stopped_on_purpose:
                self._lost_peer(rank, crash, cause)
        self._judge_standstill()
        # A rank that was stopped because of another is short of its end, but for a known reason.
        accounted_for = cause or stopped_on_purpose or self.ledger.first("run.peer-lost")
        for rank, left in remains.items():
            whole = accounted_for or self.ranks[rank].finished
            if problem := left.problem or (None if whole else "its journal has no end"):
                draft = Draft("run.evidence-missing", f"Rank {rank}: {problem}.", ranks=[rank])
                draft.cause = self.ledger.first("run.killed", "run.evidence-missing")
                self.ledger.add(draft)
            elif left.ending is not None:
                self.count()

    def _judge_crash(self, rank: int, crash: Crashed) -> None:
        if interrupted(crash):
            message = f"The run was interrupted ({quote(crash.errors[0])})."
            self._killed(Draft("run.killed", message, ranks=[rank], step=self.ranks[rank].step, time=crash.time))
        elif timed_out(crash):
            if not self.ledger.first("run.stall"):
                self._stall("The process group's own timeout ended a stall.", list(self.ranks), crash.time)
        elif not lost_peer(crash):
            judge_crash(rank, self.ranks, crash, self.ledger)

    def _judge_ending(self, rank: int, left: Remains, missed: bool) -> None:
        state, ending = self.ranks[rank], left.ending
        if ending is None or ending.cause != "itself" or state.crash or (state.finished and ending.status == 0):
            return
        how = f"exited with status {ending.status}" if ending.status >= 0 else f"got {_signal_name(-ending.status)}"
        who = "The script's first process" if ending.parent else f"Rank {rank}"
        draft = Draft("run.died", f"{who} {how} {self._where.position(rank)}.", ranks=[rank], step=state.step)
        draft.time, draft.where = ending.time, left.place
        if -ending.status in _FROM_OUTSIDE:
            draft.code = "run.killed"
            self._killed(draft)
            return
        if state.started is None:
            draft.code = "run.rig-failed"
        elif left.problem or (ending.status == 0 and not missed):
            return  # unless a peer missed it, a rank that left quietly looks like a journal that lost its end
        elif ending.status == -signal.SIGABRT and state.finished:
            draft.code = "run.aborted-at-exit"
        elif ending.status == -signal.SIGABRT and _gloo_aborted(state.backend, left):
            draft.code, draft.message = "run.collective-mismatch", f"{draft.message}\n{self._where.describe()}"
        elif ending.status < 0:
            draft.cause = self.ledger.first("gradient.invalid-sparse")
        if left.last_output:
            draft.message += f"\nIts last output: {left.last_output}"
        self.ledger.add(draft, key=str(rank))

    def _judge_stop(self) -> bool:
        """The ranks that the supervisor ended. True if that was for an error that is on record."""
        stopped: dict[str, list[int]] = defaultdict(list)
        time = 0.0
        for rank, left in self._remains.items():
            if left.ending is not None and left.ending.cause not in ("itself", "peer"):
                stopped[left.ending.cause].append(rank)
                time = left.ending.time
        if ranks := stopped["interrupt"] or stopped["suspended"]:
            suspended = f"{numbered('Rank', ranks)} stood suspended, as by SIGSTOP."
            message = "The run was interrupted." if stopped["interrupt"] else suspended
            draft = Draft("run.killed", f"{message}\n{self._where.describe()}", ranks=ranks, time=time)
            draft.step, draft.where = self.ranks[ranks[0]].step, self._remains[ranks[0]].place
            self.ledger.add(draft)
        elif ranks := stopped["stall"]:
            self._stall(f"No rank had a new event for {self.plan.timeout:g} s.", ranks, time)
        elif stopped["fail-fast"]:
            self.skip("the rest of the run", "it was stopped at the first error")
            return policy.has_error(self.plan, self.ledger.drafts)
        return False

    def _judge_standstill(self) -> None:
        """A stall that nothing has ended may yet pass, and one that a user or Slurm cut short might have."""
        seconds, patience = self._where.standstill(), self.plan.warn_after
        ranks = [rank for rank, left in self._remains.items() if left.idle and not self.ranks[rank].finished]
        crashed = any(state.crash and not interrupted(state.crash) for state in self.ranks.values())
        if ranks and patience and seconds >= patience and not (crashed or self.ledger.first("run.stall")):
            self._stall(f"No rank had a new event for {seconds:.0f} s.", ranks, 0.0).severity = "warning"

    def _killed(self, draft: Draft) -> None:
        draft.cause = self.ledger.first("run.killed")
        self.ledger.add(draft, key=str(draft.ranks))

    def _stall(self, message: str, stalled: list[int], time: float) -> Draft:
        ranks = self._where.holding_up(stalled)
        draft = Draft("run.stall", f"{message}\n{self._where.describe()}", ranks=ranks, time=time)
        draft.step, draft.where = self.ranks[ranks[0]].step, self._remains[ranks[0]].place
        return self.ledger.add(draft)

    def _lost_peer(self, rank: int, crash: Crashed, cause: Draft | None) -> None:
        alone = f"A rank left a collective that others had entered.\n{self._where.describe()}"
        draft = Draft("run.peer-lost", quote(crash.errors[0]) if cause else alone, ranks=[rank], cause=cause)
        draft.step, draft.time, draft.severity = self.ranks[rank].step, crash.time, cause.level if cause else None
        draft.where = crash.errors[0].where
        kept = self.ledger.add(draft, key="any")
        kept.ranks = sorted({*kept.ranks, rank})


def _gloo_aborted(backend: str | None, left: Remains) -> bool:
    """gloo aborts on a thread of its own when it receives more bytes than its collective expects."""
    waiting = left.inside("backward", "_pre_forward") or any("/torch/distributed/" in each[0] for each in left.frames)
    return backend is not None and waiting and "Current thread 0x" not in left.stack


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
