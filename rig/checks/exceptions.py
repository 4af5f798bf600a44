"""Turns the exceptions of ranks and replicas into findings, each under its cause."""

import re

from rig.checks import crashes
from rig.checks.crashes.context import CrashContext
from rig.checks.crashes.gradients import UNFINISHED_REDUCTION
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.ranks import RankState
from rig.store.events import Crashed, Raised

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe.*gloo|gloo.*(Broken pipe|Connection refused|[Rr]ead error)"
    r"|remote process exited|NCCL communicator was aborted|Application timeout caused pair closure",
    re.DOTALL,
)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (send|recv) operation|Watchdog caught collective operation time")
_WORKER_KILLED = re.compile(r"DataLoader worker .* is killed by signal: (Killed|Terminated|Interrupt|Hangup)")
_MISSING_ON_CPU = re.compile(r"not implemented for '(Half|BFloat16)'|computation on CPU is not implemented|with MKL")


def lost_peer(crash: Crashed) -> bool:
    """Whether a rank only failed because another had gone."""
    return all(error.type != "ConnectionResetError" and _LOST_PEER.search(error.message) for error in crash.errors)


def timed_out(crash: Crashed) -> bool:
    return all(_TIMED_OUT.search(error.message) for error in crash.errors)


def interrupted(crash: Crashed) -> bool:
    return all(error.type == "KeyboardInterrupt" or _WORKER_KILLED.match(error.message) for error in crash.errors)


def judge_crash(rank: int, ranks: dict[int, RankState], crash: Crashed, log: FindingLog) -> None:
    state = ranks[rank]
    for error in crash.errors:
        rank_or_replica = rank if error.replica is None else error.replica
        raised = RawFinding(
            "run.raised", quote(error), ranks=[rank_or_replica], step=state.step, time=crash.time, where=error.where
        )
        context = CrashContext(error, crash, state, log, ranks)
        causes = crashes.explain(context) if error.origin == "training" else []
        if not causes:
            raised.code = _unexplained(error, state)
        else:
            # DDP complains of a missing gradient one step late.
            late = context.says(UNFINISHED_REDUCTION)
            step = state.step - 1 if late and state.step else state.step
            raised.cause, *_ = [_place(cause, step, raised, log) for cause in causes]
        log.add(raised, key=raised.message)


def quote(error: Raised) -> str:
    return f"{error.type}: {error.message.strip()}".removesuffix(": ")


def _unexplained(error: Raised, state: RankState) -> str:
    if error.origin == "emulation" or (state.emulated and _MISSING_ON_CPU.search(error.message)):
        return "run.not-emulated"
    return "run.crash"


def _place(cause: RawFinding, step: int | None, raised: RawFinding, log: FindingLog) -> RawFinding:
    if cause not in log.raw_findings:
        cause.ranks, cause.step, cause.time = cause.ranks or raised.ranks, step, raised.time
        cause.where = cause.where or raised.where
    kept = log.add(cause)
    if "\ntorch said: " not in kept.message:
        kept.message += f"\ntorch said: {_first_sentence(raised.message)}"
    return kept


def _first_sentence(message: str) -> str:
    return re.split(r"\n|(?<=[a-z]\.) (?=[A-Z])", message)[0]
