"""Why a cell that Slurm was given has no verdict."""

import re
from collections.abc import Mapping
from dataclasses import replace

from rig.checks import judge
from rig.checks.judge import Problem
from rig.errors import CannotStart
from rig.report.model import Report
from rig.search.slurm import jobs
from rig.search.sweeps.manifest import SweepFolder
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
_FIRST = {"TIMEOUT": "Raise `slurm.time`. ", "OUT_OF_MEMORY": "Raise `slurm.mem`. "}
# What slurmstepd writes to the job's log, which outlasts squeue's memory.
_NOTICE = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ (?:DUE (?:TO|to) (.*?) )?\*\*\*|(oom[-_]kill)")
# By the cause's first word. A cancellation has no cause before Slurm 25.05, and "SIGNAL Terminated" from then on.
_NOTICES = {"": "CANCELLED", "SIGNAL": "CANCELLED", "TIME": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE": "NODE_FAIL"}


def explain(sweep: SweepFolder, reports: Mapping[int, Report]) -> dict[int, Report]:
    """The reports that gain a reason. One is final only if its job is known to have ended."""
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
        waiting = _with_reason(unexplained[cell], "run.evidence-missing", _DEFERRED, _AGAIN)
        explained[cell] = replace(waiting, final=False)
    for cell, task in submission.tasks.items():
        if (report := unexplained.get(cell)) is None:
            continue
        if (state := states.get(cell)) and not jobs.has_ended(state):
            message, fix = f"{_LEAD}{task} is {state.name.lower()}.", "Wait for it to end."
            if state.obstacle:
                message, fix = obstacle(task, state.obstacle), f"Mend it with `scontrol`, or `scancel` it. {_AGAIN}"
            waiting = _with_reason(report, "run.evidence-missing", message, fix)
            explained[cell] = replace(waiting, final=False)
            continue
        log = jobs.log(sweep, task)
        text = tail_text(log, 1 << 14).strip()
        ended = state.name if state and state.name in _STATES else _noticed(text)
        if how := _STATES.get(ended):
            code = "run.killed"
        elif report.final or cell not in states:
            continue
        elif not log.exists():
            code, how = "run.killed", "never started: it was cancelled, or could not write its log"
        else:
            ending = "".join(f"\n{line}" for line in text.splitlines()[-3:])
            code, how = "run.evidence-missing", f"ended and left no result. See {log}.{ending}"
        message = f"{_LEAD}{task} {how}" + "." * (code == "run.killed")
        explanation = _with_reason(report, code, message, _FIRST.get(ended, "") + _AGAIN)
        explained[cell] = replace(explanation, final=report.final or cell in states)
    return explained


def obstacle(task: str, reason: str) -> str:
    return f"{_LEAD}{task} is pending, and will not start by itself: {reason}."


def _noticed(log: str) -> str:
    """The state that the log's last notice stands for."""
    notices = _NOTICE.findall(log)
    if not notices:
        return ""
    return "OUT_OF_MEMORY" if notices[-1][1] else _NOTICES.get(notices[-1][0].partition(" ")[0], "")


def _with_reason(report: Report, code: str, message: str, fix: str) -> Report:
    return judge.with_problem(report, Problem(code, message, fix, explains_gaps=True))
