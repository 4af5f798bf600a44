"""Where each rank was when a run stopped, and which ranks it was waiting for."""

import re
from collections import defaultdict
from dataclasses import dataclass

from rig.checks.clocks import Clocks
from rig.checks.ranks import RankState
from rig.errors import UsageError
from rig.report.wording import numbered
from rig.store import loading
from rig.store.events import ENTERING_DDP, FORMAT, MEETING, Collective, Idle
from rig.store.folder import RankFolder
from rig.store.records import Ending

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_NOT_USER_CODE = re.compile(
    r"/torch/|/rig/(?!workloads/)|/lib/python[\d.]+t?/(?!(site|dist)-packages/)|^<(frozen|virtual|string)"
)
_INTERNAL = re.compile(r"/rig/(?!workloads/)|^<(frozen|virtual|string)")
_SHOWN_FRAMES = 4


@dataclass(frozen=True)
class RankExit:
    """What is recorded about a rank's exit, apart from its events."""

    ending: Ending | None
    problem: str | None = None  # why its evidence cannot be trusted
    stack: str = ""  # faulthandler's, which ends with the main thread
    last_output: str = ""
    idle: Idle | None = None

    @property
    def frames(self) -> list[tuple[str, str, str]]:
        """File, line and function, innermost first."""
        python = self.stack.partition("C stack trace (most")[0]  # which follows a fatal signal from Python 3.14 on
        main = python.rpartition("(most recent call first):")[2]
        return _FRAME.findall(main) or _FRAME.findall(self.idle.stack if self.idle else "")

    @property
    def place(self) -> str | None:
        """`file:line` of the innermost user code. Library code counts only if there is no user code."""
        own = [frame for frame in self.frames if not _NOT_USER_CODE.search(frame[0])]
        return next((_located(frame) for frame in sorted(own, key=lambda frame: "-packages/" in frame[0])), None)

    @property
    def pending(self) -> Collective | None:
        collective = self.idle and self.idle.collective
        return collective if collective and collective.pending else None

    @property
    def waits_for_backward(self) -> bool:
        """Under NCCL the rank waits at some later line, for a collective that its backward pass issued."""
        return self._issued_in("backward", "backward")

    @property
    def waits_for_ddp(self) -> bool:
        """Whether it waits in a collective that DDP issues at the start of a forward pass."""
        return self._issued_in(ENTERING_DDP, "_pre_forward")

    @property
    def in_collective(self) -> bool:
        distributed = any("/torch/distributed/" in path for path, _, _ in self.frames)
        return distributed or self._inside("backward", "_pre_forward") or self.pending is not None

    def _issued_in(self, activity: str, function: str) -> bool:
        return self.pending.during == activity if self.pending and self.pending.during else self._inside(function)

    def _inside(self, *functions: str) -> bool:
        return any("/torch/" in path and function in functions for path, _, function in self.frames)


def read_idle(folder: RankFolder) -> Idle | None:
    try:
        return loading.load(folder.idle, Idle, FORMAT, "the record of a quiet rank")
    except UsageError:
        return None


class RankPositions:
    def __init__(self, ranks: dict[int, RankState], exits: dict[int, RankExit], clocks: Clocks) -> None:
        self._ranks, self._exits, self._clocks = ranks, exits, clocks

    def idle_seconds(self) -> float:
        """A lower bound on the seconds for which no rank had a new event."""
        common, idle = self._clocks.common, {rank: end.idle for rank, end in self._exits.items() if end.idle}
        looked = [common(rank, each.since + each.seconds) for rank, each in idle.items()]
        latest = (common(rank, state.last_event) for rank, state in self._ranks.items())
        return max(looked) - max(latest) if looked else 0.0

    def position(self, rank: int) -> str:
        state = self._ranks[rank]
        if state.finished:
            return "after the steps of --max-steps" if state.stopped else "after finishing"
        return f"{'before training' if state.step is None else f'at step {state.step}'} (last event: {state.activity})"

    def describe(self) -> str:
        """A sentence on who waits for whom, if any rank waits, then each rank's position and stack."""
        alike: dict[str, list[int]] = defaultdict(list)
        for rank, end in self._exits.items():
            crash = self._ranks[rank].crash
            place = end.place or (crash.errors[0].where if crash and crash.errors else None)
            line = self.position(rank) + (f", in {place}" if place else "")
            line += f", waiting in {_named(end.pending)}" if end.pending else ""
            alike[line + (f"\n  {_stack(end)}" if end.frames else "")].append(rank)
        lines = [f"{numbered('rank', ranks)}: {position}" for position, ranks in alike.items()]
        return "\n".join(filter(None, [self._who_waits(), *lines]))

    def waited_for(self, stalled: list[int]) -> list[int]:
        """The ranks that the others wait for: those in no collective, or else those with the least progress."""

        def progress(rank: int) -> tuple[bool, int, bool]:
            state = self._ranks[rank]
            waits = state.activity == "backward" or state.activity.startswith("waiting")
            return self._exits[rank].pending is not None, -1 if state.step is None else state.step, waits

        least = min(map(progress, stalled))
        return [rank for rank in stalled if progress(rank) == least]

    def _who_waits(self) -> str | None:
        if joining := [rank for rank, state in self._ranks.items() if state.activity == MEETING and not state.crash]:
            late = [rank for rank, state in self._ranks.items() if state.backend is None and rank not in joining]
            why = f" for {numbered('rank', late)} to call it" if late else ": check their address and port"
            return f"{_subject(joining, 'waits', 'wait').capitalize()} in init_process_group{why}."
        waiting: dict[str, list[int]] = defaultdict(list)
        for rank, end in self._exits.items():
            if end.pending is not None:
                waiting[f"{end.pending.name}{_phase_words(end)}"].append(rank)
        if not waiting:
            return None
        clauses = [f"{_subject(ranks, 'waits', 'wait')} in {what}" for what, ranks in waiting.items()]
        absent = [rank for rank, end in self._exits.items() if end.pending is None]
        if absent:
            ended = all(self._ranks[rank].finished for rank in absent)
            have, be = ("has", "is") if len(absent) == 1 else ("have", "are")
            doing = f"{have} finished" if ended else f"{be} in no collective"
            sentence = f"{' and '.join(clauses)} for {numbered('rank', absent)}, which {doing}"
        elif len(waiting) > 1:
            sentence = f"{' while '.join(clauses)}, so they wait for each other"
        else:
            sentence = clauses[0]
        return f"{sentence[0].upper()}{sentence[1:]}{self._reason(len(waiting), absent)}."

    def _reason(self, kinds: int, absent: list[int]) -> str:
        pending = {rank: end for rank, end in self._exits.items() if end.pending}
        training = [rank for rank, end in pending.items() if end.waits_for_backward]
        wrapper = [rank for rank, end in pending.items() if end.waits_for_ddp]
        steps = {rank: state.step or 0 for rank, state in self._ranks.items()}
        behind = [rank for rank in steps if training and steps[rank] < steps[training[0]]]
        if behind and all(rank in pending or self._ranks[rank].finished for rank in behind):
            return f": {numbered('rank', behind)} began no further step (fewer batches, or an extra collective?)"
        evaluating = [rank for rank in wrapper if "without gradients" in self._ranks[rank].activity]
        if wrapper and len(wrapper) < len(steps) and (not absent or evaluating):
            return f": only {numbered('rank', wrapper)} called the DDP wrapper, as when one rank evaluates through it"
        if absent:
            return ""
        if kinds > 1:
            return ": the ranks call different collectives"
        distinct = {_named(end.pending) for end in pending.values() if end.pending}
        return ", but not in the same one" if len(distinct) > 1 else ", the same one: the network may have failed"


def _subject(ranks: list[int], one: str, several: str) -> str:
    return f"{numbered('rank', ranks)} {one if len(ranks) == 1 else several}"


def _phase_words(end: RankExit) -> str:
    if end.waits_for_backward:
        return " during backward"
    return " as DDP's forward pass begins" if end.waits_for_ddp else ""


def _named(collective: Collective) -> str:
    sizes = f" of {', '.join(map(str, collective.sizes))}" if collective.sizes else ""
    return f"{collective.name}{sizes} (collective {collective.number} of group {collective.group})"


def _located(frame: tuple[str, str, str]) -> str:
    return f"{frame[0].rpartition('/')[2]}:{frame[1]}"


def _stack(end: RankExit) -> str:
    """The user's innermost frames, and the innermost of all."""
    frames = [frame for frame in end.frames if not _INTERNAL.search(frame[0])]
    own = [frame for frame in frames[1:] if not _NOT_USER_CODE.search(frame[0])]
    own = [frame for frame in own if "-packages/" not in frame[0]] or own
    return " > ".join(f"{_located(frame)} {frame[2]}" for frame in reversed([*frames[:1], *own][:_SHOWN_FRAMES]))
