"""`rig report --check`: judges stored runs again, with the checks that the command line names."""

from dataclasses import replace
from pathlib import Path

from rig.checks import judge
from rig.checks.judge import Problem
from rig.checks.registry import Checks
from rig.errors import UsageError
from rig.report.model import Report
from rig.report.summary import Summary
from rig.store.folder import RunFolder
from rig.store.run import StoredRun


def again(summary: Summary, checks: Checks) -> Summary:
    """Nothing is written."""
    entries = [
        replace(each, report=_judge(summary.path / each.folder, each.report, checks)) for each in summary.entries
    ]
    return replace(summary, entries=entries)


def _judge(path: Path, stored: Report, checks: Checks) -> Report:
    try:
        report = judge.judge(StoredRun.open(RunFolder(path)), checks, again=True)
    except UsageError as error:
        return judge.with_problem(stored, Problem("run.evidence-missing", f"The run cannot be judged again: {error}"))
    # The journals do not show every reason against a pass, such as a full disk or a hunt that did not finish.
    known = {(each.code, each.message) for each in report.findings}
    for each in filter(judge.prevents_verdict, stored.findings if stored.final else ()):
        unmet = any(f"{family} is required" in each.message for family in checks.own)  # decided anew above
        if each.code != "run.check-failed" and not unmet and (each.code, each.message) not in known:
            report = judge.with_problem(report, Problem(each.code, each.message, each.fix))
    hunt = {name: result for name, result in stored.checks.items() if name == "hunt"}
    return replace(report, checks=report.checks | hunt, run=stored.run, final=stored.final, refused=stored.refused)
