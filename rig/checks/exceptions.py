"""Turns the exceptions of ranks and replicas into findings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from rig.checks.crashes import gradients, loads, operands, wrappers
from rig.checks.crashes.context import CrashContext
from rig.checks.findings import RawFinding
from rig.checks.ranks import RankState
from rig.store.events import Crashed, Raised

# The first that finds a fault is used.
_EXPLAINERS = (*wrappers.EXPLAINERS, *gradients.EXPLAINERS, *loads.EXPLAINERS, operands.explain)
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe.*gloo|gloo.*(Broken pipe|Connection refused|[Rr]ead error)"
    r"|remote process exited|NCCL communicator was aborted|Application timeout caused pair closure",
    re.DOTALL,
)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (send|recv) operation|Watchdog caught collective operation time")
_WORKER_KILLED = re.compile(r"DataLoader worker .* is killed by signal: (Killed|Terminated|Interrupt|Hangup)")
_END_OF_SENTENCE = re.compile(r"\n|(?<=[a-z]\.) (?=[A-Z])")
_MISSING_ON_CPU = re.compile(r"not implemented for '(Half|BFloat16)'|computation on CPU is not implemented|with MKL")


def lost_peer(crash: Crashed) -> bool:
    """Whether a rank only failed because another rank had ended."""
    return all(error.type != "ConnectionResetError" and _LOST_PEER.search(error.message) for error in crash.errors)


def timed_out(crash: Crashed) -> bool:
    return all(_TIMED_OUT.search(error.message) for error in crash.errors)


def interrupted(crash: Crashed) -> bool:
    return all(error.type == "KeyboardInterrupt" or _WORKER_KILLED.match(error.message) for error in crash.errors)


def explain_crash(
    rank: int, ranks: Mapping[int, RankState], crash: Crashed, faults: Mapping[str, RawFinding]
) -> Iterator[RawFinding]:
    """Each exception, after the faults that explain it. `faults` has the first earlier fault of each code."""
    state = ranks[rank]
    for error in crash.errors:
        context, text = CrashContext(error, crash, rank, ranks, faults), quote(error)
        who = [rank if error.replica is None else error.replica]
        # DDP reports a missing gradient one step late.
        step = state.step - 1 if state.step and context.says(gradients.UNFINISHED_REDUCTION) else state.step
        causes = []
        explanations = (list(explain(context)) for explain in _EXPLAINERS if error.origin == "training")
        for cause in next(filter(None, explanations), ()):
            if cause is not faults.get(cause.code):
                where = cause.where or error.where
                cause = replace(cause, ranks=cause.ranks or who, step=step, time=crash.time, where=where)
            causes.append(replace(cause, quote=_END_OF_SENTENCE.split(text)[0]))
        yield from causes
        code, first = ("run.raised", causes[0]) if causes else (_unexplained(error, state), None)
        yield RawFinding(code, text, None, who, state.step, crash.time, error.where, subject=text, cause=first)


def quote(error: Raised) -> str:
    return f"{error.type}: {error.message.strip()}".removesuffix(": ")


def _unexplained(error: Raised, state: RankState) -> str:
    if error.origin == "emulation" or (state.emulated and _MISSING_ON_CPU.search(error.message)):
        return "run.not-emulated"
    return "run.crash"
