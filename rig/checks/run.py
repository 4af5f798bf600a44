"""Did every rank run to its end? If not: which failed first, and where was each?"""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass

from rig.checks.check import Check
from rig.checks.exceptions import judge_crash, lost_peer, quote
from rig.checks.ledger import Draft
from rig.journal.events import Approximated, Unchecked
from rig.journal.reader import Step
from rig.journal.records import Ending
from rig.report.wording import numbered

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_NOT_THE_USERS = re.compile(
    r"/torch/|/rig/(?!workloads/)|/lib/python[\d.]+t?/(?!(site|dist)-packages/)|^<(frozen|virtual)"
)


@dataclass(frozen=True)
class Remains:
    """What a rank left beside its events."""

    ending: Ending | None
    problem: str | None = None  # why its evidence cannot be trusted
    stack: str = ""
    last_output: str = ""

    @property
    def place(self) -> str | None:
        """`file:line` of the innermost user code on the main thread's stack, which faulthandler writes last."""
        frames = _FRAME.findall(self.stack.rpartition("(most recent call first):")[2])
        own = (f"{path.rpartition('/')[2]}:{line}" for path, line, _ in frames if not _NOT_THE_USERS.search(path))
        return next(own, None)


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
        crashed = sorted((state.crash.time, rank) for rank, state in self.ranks.items() if state.crash)
        crashes = [(rank, crash) for _, rank in crashed if (crash := self.ranks[rank].crash)]
        for rank, crash in crashes:
            if not lost_peer(crash):
                judge_crash(rank, self.ranks, crash, self.ledger)
        for rank, left in remains.items():
            self._judge_ending(rank, left, missed=any(lost_peer(crash) for _, crash in crashes))
        self._judge_stop(remains)
        failures = self.ledger.find(
            "run.raised", "run.crash", "run.not-emulated", "run.died", "run.killed", "run.stall"
        )
        cause = min(failures, key=lambda draft: draft.time, default=None)
        for rank, crash in crashes:
            if lost_peer(crash):
                self._lost_peer(rank, quote(crash.errors[0]), crash.time, cause, remains)
        for rank, left in remains.items():
            # A rank that was stopped because of another is short of its end, but for a known reason.
            accounted_for = self.ranks[rank].finished or self.ledger.first("run.peer-lost") or failures
            if problem := left.problem or (None if accounted_for else "its journal has no end"):
                draft = Draft("run.evidence-missing", f"Rank {rank}: {problem}.", ranks=[rank])
                draft.cause = self.ledger.first("run.killed", "run.evidence-missing")
                self.ledger.add(draft)
            elif left.ending is not None:
                self.count()

    def _judge_ending(self, rank: int, left: Remains, missed: bool) -> None:
        state, ending = self.ranks[rank], left.ending
        if ending is None or ending.cause != "itself" or state.crash or (state.finished and ending.status == 0):
            return
        how = f"exited with status {ending.status}" if ending.status >= 0 else f"got {_signal_name(-ending.status)}"
        draft = Draft("run.died", f"Rank {rank} {how} {self._position(rank)}.", ranks=[rank], step=state.step)
        draft.time, draft.where = ending.time, left.place
        if -ending.status in _FROM_OUTSIDE:
            draft.code = "run.killed"
        elif state.started is None:
            draft.code = "run.rig-failed"
        elif left.problem or (ending.status == 0 and not missed):
            return  # unless a peer missed it, a rank that left quietly looks like a journal that lost its end
        else:
            draft.cause = self.ledger.first("gradient.invalid-sparse") if ending.status < 0 else None
        if left.last_output and draft.code != "run.killed":
            draft.message += f"\nIts last output: {left.last_output}"
        self.ledger.add(draft, key=str(rank))

    def _judge_stop(self, remains: dict[int, Remains]) -> None:
        """The ranks that the supervisor ended."""
        stopped: dict[str, list[int]] = defaultdict(list)
        time = 0.0
        for rank, left in remains.items():
            if left.ending is not None and left.ending.cause in ("stall", "suspended", "interrupt"):
                stopped[left.ending.cause].append(rank)
                time = left.ending.time
        if ranks := stopped["interrupt"]:
            code, message = "run.killed", "The run was interrupted."
        elif ranks := stopped["suspended"]:
            code, message = "run.killed", f"{numbered('Rank', ranks)} stood suspended, as by SIGSTOP."
        elif ranks := stopped["stall"]:
            code, message = "run.stall", f"No rank had a new event for {self.plan.timeout:g} s."
            ranks = self._holding_up(ranks)
        else:
            return
        draft = Draft(code, f"{message}\n{self._positions(remains)}", ranks=ranks, step=self.ranks[ranks[0]].step)
        draft.time, draft.where = time, remains[ranks[0]].place
        self.ledger.add(draft)

    def _holding_up(self, stalled: list[int]) -> list[int]:
        """The ranks that got least far. The others wait for them in backward, or at the end."""

        def progress(rank: int) -> tuple[int, bool]:
            state = self.ranks[rank]
            waits = state.activity == "backward" or state.activity.startswith("waiting")
            return (-1 if state.step is None else state.step, waits)

        least = min(map(progress, stalled))
        return [rank for rank in stalled if progress(rank) == least]

    def _lost_peer(self, rank: int, said: str, time: float, cause: Draft | None, remains: dict[int, Remains]) -> None:
        message = said if cause else f"A rank left a collective that others had entered.\n{self._positions(remains)}"
        draft = Draft("run.peer-lost", message, ranks=[rank], step=self.ranks[rank].step, time=time, cause=cause)
        draft.severity = cause.level if cause else None
        kept = self.ledger.add(draft, key="any")
        kept.ranks = sorted({*kept.ranks, rank})

    def _position(self, rank: int) -> str:
        state = self.ranks[rank]
        if state.finished:
            return "after finishing"
        return f"{'before training' if state.step is None else f'at step {state.step}'} (last event: {state.activity})"

    def _positions(self, remains: dict[int, Remains]) -> str:
        alike: dict[str, list[int]] = defaultdict(list)
        for rank, left in remains.items():
            alike[self._position(rank) + (f", in {left.place}" if left.place else "")].append(rank)
        return "\n".join(f"{numbered('rank', ranks)}: {position}" for position, ranks in alike.items())


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
