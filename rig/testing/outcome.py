"""Chooses the test's outcome from the results of its ranks."""

import signal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from rig.report.wording import numbered
from rig.store.reader import tail_text
from rig.testing import stacks
from rig.testing.messages import Reported
from rig.testing.supervisor import TestRank, TestSupervisor

_MOST_OUTPUT = 1 << 22


class Weight(IntEnum):
    """The lowest decides the outcome."""

    FAULT = 0
    EXPECTED_FAILURE = 1
    SKIP = 2
    LOST_PEER = 3  # only reported if nothing above explains it
    UNEXPECTED_PASS = 4  # only true if no rank failed


@dataclass(frozen=True)
class Cause:
    weight: Weight
    time: float
    rank: TestRank | None
    headline: str
    reported: Reported | None = None


def first_cause(supervisor: TestSupervisor, phases: tuple[str, ...]) -> Cause | None:
    """Why these phases did not pass. An exit or a hang belongs to the first phase that it interrupted."""
    causes = [cause for rank in supervisor.ranks for cause in _causes(rank, phases)]
    stopped = [
        rank for rank in supervisor.ranks if rank.ending is not None and rank.ending.cause in ("stall", "suspended")
    ]
    late = [rank.number for rank in stopped if "teardown" in phases or not rank.past_the_body]
    if late and (seconds := supervisor.timed_out_after):
        causes.append(
            Cause(Weight.FAULT, float("inf"), None, f"Timeout: {numbered('rank', late)} still ran after {seconds:g} s.")
        )
    return min(causes, key=lambda cause: (cause.weight, cause.time), default=None)


def _causes(rank: TestRank, phases: tuple[str, ...]) -> Iterator[Cause]:
    for each in rank.reports:
        outcome, expected = each.report["outcome"], "wasxfail" in each.report
        if each.when not in phases or (outcome == "passed" and not expected):
            continue
        if each.lost_peer:
            weight = Weight.LOST_PEER
        elif not each.error:
            weight = Weight.UNEXPECTED_PASS
        else:
            weight = Weight.FAULT if outcome == "failed" else Weight.EXPECTED_FAILURE if expected else Weight.SKIP
        yield Cause(weight, each.time, rank, each.error, each)
    if rank.died and rank.ending is not None and ("teardown" in phases or not rank.past_the_body):
        # Its peers may have noticed its exit before this process did.
        crashed = rank.folder.stack.stat().st_mtime if _read(rank.folder.stack) else rank.ending.time
        yield Cause(Weight.FAULT, crashed, rank, f"Rank {rank.number} {_death(rank.ending.status)}.")


def positions(supervisor: TestSupervisor, cause: Cause | None) -> str:
    """How each rank ended, with its stack unless its own report says more. Equal entries are merged."""
    alike: dict[str, list[int]] = defaultdict(list)
    explained = cause is not None and cause.reported is not None and not cause.reported.lost_peer
    for rank in supervisor.ranks:
        alike[_position(rank, cause, explained)].append(rank.number)
    return "\n".join(f"{numbered('rank', numbers)}: {position}" for position, numbers in alike.items())


def _position(rank: TestRank, cause: Cause | None, explained: bool) -> str:
    if cause is not None and cause.rank is rank and explained:
        return "failed first, as shown above"
    error = next((each for each in rank.reports if each.error), None)
    if error is not None and not rank.died:
        if not error.raised:
            return "skipped the test"
        state = "lost its connection to a rank that had exited" if error.lost_peer else "failed too"
        return state if explained else f"{state}\n{stacks.trimmed(error.stack)}"
    if rank.died and rank.ending is not None:
        state = _death(rank.ending.status).removeprefix("was ")
    elif rank.has_reported("teardown"):
        return "finished the test"
    else:
        state = "stopped here"
    return f"{state}\n{stacks.trimmed(_read(rank.folder.stack)) or '  (no stack)'}"


def output(rank: TestRank) -> list[tuple[str, str]]:
    """Report sections, under titles that `--show-capture` and `--junitxml` recognise."""
    logged = (text for each in rank.reports[-1:] for title, text in each.report["sections"] if "Captured log" in title)
    streams = {"stdout": _read(rank.folder.log), "stderr": _read(rank.folder.errors), "log": "\n".join(logged)}
    return [(f"Captured {name} of rank {rank.number}", text) for name, text in streams.items() if text]


def _death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


def _read(path: Path) -> str:
    return tail_text(path, _MOST_OUTPUT)
