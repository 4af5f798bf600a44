"""Explains why a cell that was submitted to Slurm has no verdict."""

import re
from collections.abc import Mapping
from dataclasses import replace

from rig.checks import judge
from rig.checks.judge import Problem
from rig.errors import CannotStart
from rig.report.model import Report
from rig.search.manifest import SweepFolder
from rig.search.slurm import jobs
from rig.store.reader import tail_text

_LEAD = "Slurm job "
_STATES = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
    "PREEMPTED": "was preempted",
}
_AGAIN = "Submit the same command again, with the same `out`: only the cells without a verdict will run."
_DEFERRED = "Slurm's limit on submitted jobs has left no room for this cell."
_ADVICE = {"TIMEOUT": "Raise `slurm.time`. ", "OUT_OF_MEMORY": "Raise `slurm.mem`. "}
# slurmstepd writes these to the job's log, where they remain after squeue has dropped the job.
_NOTICE = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ (?:DUE (?:TO|to) (.*?) )?\*\*\*|(oom[-_]kill)")
# By the cause's first word. A cancellation has no cause before Slurm 25.05, and "SIGNAL Terminated" from then on.
_NOTICES = {"": "CANCELLED", "SIGNAL": "CANCELLED", "TIME": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE": "NODE_FAIL"}


def explain(sweep: SweepFolder, reports: Mapping[int, Report]) -> dict[int, Report]:
    """Returns the reports to which it added a reason. One becomes final only if its job is known to have ended."""
    unexplained = {
        cell: report
        for cell, report in reports.items()
        if (not report.final or report.verdict == "incomplete")
        and not any(finding.message.startswith(_LEAD) for finding in report.findings)
    }
    if not unexplained or (submission := jobs.load(sweep)) is None:
        return {}
    try:
        states = submission.states()
    except CannotStart:
        states = {}
    explained = {}
    for cell in unexplained.keys() & submission.deferred:
        explained[cell] = _with_reason(unexplained[cell], "run.evidence-missing", _DEFERRED, _AGAIN, final=False)
    for cell, task in submission.tasks.items():
        if (report := unexplained.get(cell)) is None:
            continue
        if (state := states.get(cell)) and not jobs.has_ended(state):
            message, fix = f"{_LEAD}{task} is {state.name.lower()}.", "Wait for it to end."
            if state.blocked_by:
                message, fix = blocked(task, state.blocked_by), f"Fix it with `scontrol`, or `scancel` it. {_AGAIN}"
            explained[cell] = _with_reason(report, "run.evidence-missing", message, fix, final=False)
            continue
        log = sweep.slurm / f"{task}.log"
        text = tail_text(log, 1 << 14).strip()
        ended = state.name if state and state.name in _STATES else _state_in_log(text)
        if ended in _STATES:
            code, how = "run.killed", f"{_STATES[ended]}."
        elif report.final or cell not in states:
            continue
        elif not log.exists():
            code, how = "run.killed", "never started: it was cancelled, or could not write its log."
        else:
            code, how = (
                "run.evidence-missing",
                "\n".join([f"ended and left no result. See {log}.", *text.splitlines()[-3:]]),
            )
        fix = _ADVICE.get(ended, "") + _AGAIN
        explained[cell] = _with_reason(report, code, f"{_LEAD}{task} {how}", fix, final=report.final or cell in states)
    return explained


def blocked(task: str, reason: str) -> str:
    return f"{_LEAD}{task} is pending, and will not start by itself: {reason}."


def _state_in_log(log: str) -> str:
    """The state that the log's last notice stands for."""
    if not (notices := _NOTICE.findall(log)):
        return ""
    return "OUT_OF_MEMORY" if notices[-1][1] else _NOTICES.get(notices[-1][0].partition(" ")[0], "")


def _with_reason(report: Report, code: str, message: str, fix: str, final: bool) -> Report:
    problem = Problem(code, message, fix, explains=("run.killed", "run.evidence-missing"))
    return replace(judge.with_problem(report, problem), final=final)
