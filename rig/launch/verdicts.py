"""Stores and loads a run's report: at its start, at its end, and in between."""

import math
import os
from dataclasses import replace

from rig.checks import judge
from rig.checks.follower import Follower
from rig.checks.judge import Problem
from rig.checks.positions import read_idle
from rig.checks.registry import BUILT_IN, Checks
from rig.errors import CannotStart
from rig.launch import notices
from rig.launch.presence import is_in_progress
from rig.report.model import Report, load_report
from rig.store.folder import RunFolder, encode, write_atomically
from rig.store.records import Plan
from rig.store.run import StoredRun, load_plan

_MISSING = "run.evidence-missing"
_LIVE_SECONDS = 2.0


def without_verdict(folder: RunFolder, plan: Plan, code: str, message: str) -> Report:
    return judge.without_evidence(StoredRun(folder, plan), Problem(code, message))


def unstarted(folder: RunFolder, plan: Plan, reason: str) -> Report:
    return without_verdict(folder, plan, "run.rig-failed", f"The run could not start. {reason}")


def pending(folder: RunFolder, plan: Plan, message: str) -> Report:
    return replace(without_verdict(folder, plan, _MISSING, message), final=False)


def current(folder: RunFolder, checks: Checks = BUILT_IN) -> Report:
    """The stored report if it is final, and otherwise what the journals show now. Nothing is written."""
    has_plan = os.path.lexists(folder.plan)
    if os.path.lexists(folder.report) or not has_plan:
        report = stored(folder)
        if not has_plan or (report.final and _is_own(report, folder)):
            return replace(report, run=replace(report.run, out=str(folder.path)))  # the folder may have moved
    return replace(judge.judge(StoredRun.open(folder), checks), final=False)


def live(folder: RunFolder) -> Report:
    """As `current`, but a run in progress is judged only for a moment, and is said to be running."""
    if not is_in_progress(folder) or stored(folder).final:
        return current(folder)
    run = StoredRun.open(folder)
    pauses = (idle.seconds for each in run.ranks() if (idle := read_idle(each)))
    if not run.plan.ranks or max(pauses, default=0) >= (run.plan.warn_after or math.inf):
        # Only the ends of the journals show a stall. The ranks have then stored all their events.
        problem = Problem(_MISSING, "The run has not ended.", "Wait for its end.", explains=(_MISSING,))
        return replace(judge.with_problem(judge.judge(run), problem), final=False, running=True)
    if (published := folder.report_so_far(run.plan.attempt)).exists():
        return load_report(published)
    (follower := Follower(run, BUILT_IN)).advance(_LIVE_SECONDS)
    return replace(follower.report(), running=True)


def stored(folder: RunFolder) -> Report:
    return load_report(folder.report)


def store(folder: RunFolder, report: Report) -> None:
    """On a full disk, any verdict but a pass can still be shown."""
    try:
        write_atomically(folder.report, encode(report))
    except OSError as error:
        problem = f"{folder.report} cannot be written: {error.strerror}"
        if report.verdict == "pass":
            raise CannotStart(f"{problem}, so there is no verdict.") from None
        notices.say(f"{problem}.")


def conclude(folder: RunFolder, report: Report, storage_problem: str = "") -> Report:
    """Store the final report. It cannot pass if that fails, or if a rank could not store its events."""
    if storage_problem:
        message = f"Not all evidence could be written to {folder.path}: {storage_problem}."
        report = judge.with_problem(report, Problem(_MISSING, message, explains=(_MISSING,)))
    try:
        store(folder, report)
    except CannotStart as error:
        return judge.with_problem(report, Problem(_MISSING, str(error)))
    return report


def _is_own(report: Report, folder: RunFolder) -> bool:
    """A report with a pass or with exit code 0 counts only if it has this run's id."""
    return (report.verdict != "pass" and report.exit_code != 0) or report.run.id == load_plan(folder).run_id
