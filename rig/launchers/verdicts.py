"""A run's report: at its start, at its end, and for whoever looks in between."""

import contextlib
import itertools
import os
import signal
from dataclasses import replace

from msgspec import structs

from rig.checks import heat_map, judge
from rig.checks.exceptions import quote
from rig.errors import UsageError
from rig.journal import records
from rig.journal.events import Crashed, Unwatched
from rig.journal.folder import RankFolder, RunFolder, encode, write_atomically
from rig.journal.reader import Journal
from rig.journal.records import Ending, Plan
from rig.launchers import notices
from rig.report import storage
from rig.report.codes import CODES
from rig.report.model import Attempt, Finding, Report
from rig.training.assignment import CannotStart


def judged(folder: RunFolder, plan: Plan) -> Report:
    """The report of the plan's attempt, with its heat map and with what earlier attempts found."""
    report = _excusing_lost_peers(judge.judge(folder, plan, plan.attempt), folder, plan)
    report = _completed(replace(report, heat_map=heat_map.draw(folder, plan, report.findings)), folder, plan)
    if report.verdict == "pass" and (failure := _failure_in_script(folder, plan)):
        return _with_gap(report, folder, plan, failure, "run.not-checked")
    return report


def without_verdict(folder: RunFolder, plan: Plan, code: str, message: str) -> Report:
    return _completed(judge.without_evidence(folder, plan, code, message), folder, plan)


def unstarted(folder: RunFolder, plan: Plan, reason: str) -> Report:
    return without_verdict(folder, plan, "run.rig-failed", f"The run could not start. {reason}")


def pending(folder: RunFolder, plan: Plan, message: str) -> Report:
    return replace(without_verdict(folder, plan, "run.evidence-missing", message), final=False)


def current(folder: RunFolder) -> Report:
    """The stored report if it is final, and otherwise what the journals show now. Nothing is written."""
    has_plan = os.path.lexists(folder.plan)
    if os.path.lexists(folder.report) or not has_plan:
        report = stored(folder)
        if not has_plan or (report.final and _is_own(report, folder)):
            return replace(report, run=replace(report.run, out=str(folder.path)))  # the folder may have moved
    plan = _with_latest_launch(folder, load_plan(folder))
    report = judged(folder, plan)
    if report.verdict == "pass" and not _script_ended_well(folder, plan):
        message = "The ranks have ended, and nothing records that the script which started them ended well."
        report = _with_gap(report, folder, plan, message)
    return replace(report, final=False)


def stored(folder: RunFolder) -> Report:
    return storage.load_report(folder.report)


def store(folder: RunFolder, report: Report) -> None:
    """On a full disk, any verdict but a pass can still be shown."""
    try:
        write_atomically(folder.report, encode(report))
    except OSError as error:
        problem = f"{folder.report} cannot be written: {error.strerror}"
        if report.verdict == "pass":
            raise CannotStart(f"{problem}, so there is no verdict.") from None
        notices.say(f"{problem}.")


def conclude(folder: RunFolder, plan: Plan, report: Report, storage_problem: str = "") -> Report:
    """Store the final report. What comes back is no pass if that fails, or if a rank could not store its events."""
    if storage_problem:
        message = f"Not all evidence could be written to {folder.path}: {storage_problem}."
        report = _with_gap(report, folder, plan, message)
    try:
        store(folder, report)
    except CannotStart as error:
        return _with_gap(report, folder, plan, str(error))
    return report


def load_plan(folder: RunFolder) -> Plan:
    return storage.load(folder.plan, Plan, records.FORMAT, "a run's plan")


def read_ending(folder: RankFolder) -> Ending | None:
    try:
        return storage.load(folder.ending, Ending, records.FORMAT, "the record of a rank's end")
    except UsageError:
        return None


def _with_gap(
    report: Report, folder: RunFolder, plan: Plan, message: str, code: str = "run.evidence-missing"
) -> Report:
    """Errors that were found stay errors, and stay first."""
    (gap,) = judge.without_evidence(folder, plan, code, message).findings
    gap, run = replace(gap, id=len(report.findings) + 1), report.checks["run"]
    checks = report.checks | {"run": replace(run, status="not_checked") if run.status == "passed" else run}
    if report.verdict == "fail":
        return replace(report, findings=[*report.findings, gap], checks=checks, expected=False)
    return replace(report, verdict="incomplete", findings=[gap, *report.findings], checks=checks)


def _is_own(report: Report, folder: RunFolder) -> bool:
    """Another run's pass, or its met `expect`, must not stand for this one."""
    return (report.verdict != "pass" and report.exit_code != 0) or report.run.id == load_plan(folder).run_id


def _script(folder: RunFolder, plan: Plan) -> RankFolder | None:
    """The files of a script's first process, if that started the ranks."""
    scripts = (folder.script(attempt) for attempt in range(plan.attempt, -1, -1))
    return next((each for each in scripts if each.path.exists()), None)


def _failure_in_script(folder: RunFolder, plan: Plan) -> str | None:
    script = _script(folder, plan)
    for event in Journal(script.journal, plan.run_id, 0) if script else ():
        if isinstance(event, Unwatched):
            return event.what
        if isinstance(event, Crashed):
            return f"A thread of the process that started the ranks raised {quote(event.errors[0])}"
    return None


def _script_ended_well(folder: RunFolder, plan: Plan) -> bool:
    """A script that starts its own ranks may go on after them, and start more."""
    if (script := _script(folder, plan)) is None:
        return True
    return (ending := read_ending(script)) is not None and ending.status == 0


def _with_latest_launch(folder: RunFolder, plan: Plan) -> Plan:
    """A watched script may have started ranks that its supervisor, killed or on a full disk, never put in the plan."""
    with contextlib.suppress(OSError, ValueError):
        for attempt in itertools.count(plan.attempt):
            if not 0 < (ranks := int(str(folder.ranks(attempt).readlink()))) <= records.MAX_RANKS:
                break
            plan = structs.replace(plan, attempt=attempt, ranks=ranks, world_size=ranks)
    return plan


def _excusing_lost_peers(report: Report, folder: RunFolder, plan: Plan) -> Report:
    """To lose a peer, or to time out waiting for it, is no fault of the training if it vanished with its supervisor."""
    if not (lost := [each for each in _faults(report.findings) if each.code in ("run.peer-lost", "run.stall")]):
        return report
    endings = [read_ending(folder.rank(plan.attempt, rank)) for rank in range(plan.ranks)]
    if any(each and each.cause == "stall" for each in endings):  # the supervisors were alive, and ended the stall
        lost = [each for each in lost if each.code != "run.stall"]
    killed = any(each and (each.cause, each.status) == ("itself", -signal.SIGKILL) for each in endings)
    codes = ["run.killed"] * killed + ["run.evidence-missing"] * (None in endings)
    if not lost or (missing := next((each for each in report.findings if each.code in codes), None)) is None:
        return report
    cause = missing.caused_by or missing.id
    lost += [each for each in report.findings if each.caused_by in {root.id for root in lost}]
    excused = [replace(each, severity="warning", caused_by=cause) for each in lost]
    findings = [*(each for each in report.findings if each not in lost), *excused]
    checks = dict(report.checks)
    if not any(each.severity == "error" and each.code.startswith("run.") for each in findings):
        checks["run"] = replace(checks["run"], status="not_checked")
    return replace(report, findings=findings, checks=checks, verdict="fail" if _faults(findings) else "incomplete")


def _completed(report: Report, folder: RunFolder, plan: Plan) -> Report:
    report = replace(report, run=replace(report.run, nodes=plan.nodes, attempt=plan.attempt))
    for number in range(plan.attempt):
        # A script's own next launch has no supervisor of its own, and so no `script` folder.
        restarted = folder.script(number + 1).path.exists() or not folder.ranks(number + 1).is_symlink()
        try:
            earlier = storage.load_report(folder.earlier_report(number))
        except UsageError:
            attempt = Attempt(number=number, verdict="incomplete", codes=["run.evidence-missing"])
        else:
            roots = [each for each in earlier.findings if each.caused_by is None]
            codes = {each.code: None for each in roots if each.severity == "error" or _undecided(each)}
            attempt = Attempt(number=number, verdict=earlier.verdict, codes=list(codes), restarted=restarted)
            # A launch without a backward pass only evaluated, and so has nothing to compare.
            trained = [each for each in roots if earlier.losses or each.code != "run.nothing-compared"]
            carried = _faults(roots) if restarted else [each for each in trained if each.severity != "note"]
            report = _remembering(report, carried, number, lenient=restarted and not plan.strict)
        report = replace(report, earlier=[*report.earlier, attempt])
    return report


def _remembering(report: Report, faults: list[Finding], attempt: int, lenient: bool) -> Report:
    """A restart is meant to get past a crash, which becomes a warning. It does not undo wrong training."""
    findings, checks = list(report.findings), dict(report.checks)
    for fault in faults:
        if any((each.code, each.tensor) == (fault.code, fault.tensor) for each in findings):
            continue
        family = fault.code.partition(".")[0]
        fault = replace(fault, id=len(findings) + 1, message=f"In attempt {attempt}: {fault.message}")
        if family == "run" and lenient:
            findings.append(replace(fault, severity="warning"))
        elif fault.severity != "error":
            findings.append(fault)
            if _undecided(fault) and "run" in checks and checks["run"].status == "passed":
                checks["run"] = replace(checks["run"], status="not_checked")
        else:
            findings.insert(0, fault)
            checks |= {family: replace(checks[family], status="failed")} if family in checks else {}
    codes = {each.code for each in _faults(findings)}
    expected = bool(codes) and codes == set(report.expect) and not any(map(_undecided, findings))
    verdict = "fail" if codes else "incomplete" if any(map(_undecided, findings)) else report.verdict
    return replace(report, findings=findings, checks=checks, verdict=verdict, expected=expected)


def _faults(findings: list[Finding]) -> list[Finding]:
    return [each for each in findings if each.severity == "error" and each.caused_by is None]


def _undecided(finding: Finding) -> bool:
    return finding.code in CODES and CODES[finding.code].no_verdict
