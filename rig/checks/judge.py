"""From a stored run to its report. Nothing here writes a file or reads a clock, and only `_decide` sets a verdict."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from rig.checks import saved
from rig.checks.evaluation import Evaluation
from rig.checks.exceptions import quote
from rig.checks.registry import BUILT_IN, Checks
from rig.errors import UsageError
from rig.report.codes import CODES
from rig.report.model import Report, load_report
from rig.store.events import Crashed, Unwatched
from rig.store.reader import Journal
from rig.store.records import WATCH
from rig.store.report import Attempt, CheckResult, Finding, Skipped
from rig.store.run import StoredRun, read_ending

_CHECK_FAILED = "run.check-failed"


@dataclass(frozen=True)
class Problem:
    """A reason against a pass that no journal shows, such as a full disk or Slurm's time limit."""

    code: str
    message: str
    fix: str | None = None
    """In place of the code's usual remedy."""
    explains: tuple[str, ...] = ()
    """The codes of the findings that follow from it."""


def judge(run: StoredRun, checks: Checks = BUILT_IN, *, again: bool = False) -> Report:
    """`again`: the user's checks may have changed, so they also run on the attempts that a restart replaced."""
    if not run.plan.ranks:  # a watched script that has yet to start them
        return without_evidence(run, Problem("run.evidence-missing", "No rank has begun to train."), checks)
    report = _of_attempt(run, checks)
    while (earlier := _launch_before_evaluation(run, report, checks)) is not None:
        run, report = earlier, _of_attempt(earlier, checks)
    report = _with_earlier_attempts(report, run, checks, again)
    missing = [family for family in run.plan.own_checks if family not in checks.own]
    if missing and not any(map(prevents_verdict, report.findings)):
        message = f"Checks that the run had are not loaded now: {', '.join(missing)}. Name their modules with --check."
        report = with_problem(report, Problem("run.not-checked", message))
    if report.verdict == "pass" and (problem := next(_problems_of_script(run), None)):
        return with_problem(report, problem)
    return report


def so_far(evaluation: Evaluation, checks: Checks) -> Report:
    """The report of a run that has not ended."""
    last = evaluation.progress.last
    judged = "No step has been judged yet." if last < 0 else f"It has been judged up to step {last:,}."
    problem = Problem("run.evidence-missing", f"The run has not ended. {judged}", "Wait for its end.")
    report = with_problem(evaluation.report(running=True), problem)
    return replace(_with_earlier_attempts(report, evaluation.context.run, checks), final=False)


def earlier_launches(run: StoredRun, checks: Checks) -> Iterator[Report]:
    """The whole reports of the launches that a watched script made before this one."""
    launches = (run.launch(number) for number in range(run.plan.attempt) if not run.is_restart(number + 1))
    return (_of_attempt(launch, checks) for launch in launches if launch)


def without_evidence(run: StoredRun, problem: Problem, checks: Checks = BUILT_IN) -> Report:
    """The report of a run that has not begun or cannot be read."""
    report = Evaluation(run, checks).report()
    report = replace(report, checks=report.checks | {"run": CheckResult(status="not_checked", compared=0)})
    return _with_earlier_attempts(with_problem(report, problem), run, checks)


def with_problem(report: Report, problem: Problem) -> Report:
    """The problem comes after the errors, which stay errors."""
    number, code = max((each.id for each in report.findings), default=0) + 1, CODES[problem.code]
    added = Finding(
        id=number, code=code.name, severity="warning", message=problem.message, fix=problem.fix or code.remedy
    )
    gaps = {each.id for each in report.findings if each.code in problem.explains}
    findings = [
        replace(each, caused_by=number) if {each.id, each.caused_by} & gaps else each for each in report.findings
    ]
    faults = {each.id for each in root_errors(findings)}
    findings.insert(sum(each.id in faults or each.caused_by in faults for each in findings), added)
    return _decide(report, findings)


def root_errors(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.severity == "error" and each.caused_by is None]


def prevents_verdict(finding: Finding) -> bool:
    return finding.code in CODES and CODES[finding.code].no_verdict


def _decide(report: Report, findings: list[Finding]) -> Report:
    """The report with these findings, and with the verdict and statuses that follow from them."""
    faults = {each.code for each in root_errors(findings)}
    undecided = next(filter(prevents_verdict, findings), None)
    failed = {each.code.partition(".")[0] for each in findings if each.severity == "error"}
    checks = {name: replace(each, status="failed") if name in failed else each for name, each in report.checks.items()}
    if undecided and "run" not in failed and (own := checks.get("run")):
        whole = Skipped(what="the run as a whole", reason=f"see {undecided.code}")
        skipped = own.skipped if any(each.what == whole.what for each in own.skipped) else [*own.skipped, whole]
        checks["run"] = replace(own, status="not_checked", skipped=skipped)
    return replace(
        report,
        findings=findings,
        checks=checks,
        verdict="fail" if faults else "incomplete" if undecided else "pass",
        expected=bool(faults) and faults == set(report.expect) and not undecided,
    )


def _of_attempt(run: StoredRun, checks: Checks) -> Report:
    evaluation = saved.resume(run, checks)
    report, finished = evaluation.finish(), evaluation.context.finished
    report = _without_lost_peers(_decide(report, report.findings), run)
    if finished and not any(map(prevents_verdict, report.findings)):
        for message in list(_unmet_requirements(report, run)):
            report = with_problem(report, Problem("run.not-checked", message))
    return report


def _unmet_requirements(report: Report, run: StoredRun) -> Iterator[str]:
    """`--parity` implies that parity is required, but needs no second reason where there is an error."""
    plan = run.plan
    implied = ["parity"] if plan.strategy == WATCH and plan.parity and report.verdict != "fail" else []
    with suppress(UsageError):
        implied = implied if implied and run.parity().applies else []
    for family in dict.fromkeys([*plan.require, *implied]):
        if (result := report.checks.get(family)) and result.status == "not_checked":
            reasons = (f"{each.what}: {each.reason}" for each in result.skipped)
            yield "\n".join([f"{family} is required, and was not checked.", *reasons])
        elif result is None and family not in plan.own_checks:
            yield f"{family} is required, and there is no such check."


def _without_lost_peers(report: Report, run: StoredRun) -> Report:
    """To lose a peer, or to time out waiting for it, is no fault of the training if that peer was killed."""
    if not (lost := [each for each in root_errors(report.findings) if each.code in ("run.peer-lost", "run.stall")]):
        return report
    endings = [read_ending(folder) for folder in run.ranks()]
    if any(each and each.cause == "stall" for each in endings):  # the supervisors were alive, and ended the stall
        lost = [each for each in lost if each.code != "run.stall"]
    killed = any(each and (each.cause, each.status) == ("itself", -signal.SIGKILL) for each in endings)
    codes = ["run.killed"] * killed + ["run.evidence-missing"] * (None in endings)
    if not lost or (missing := next((each for each in report.findings if each.code in codes), None)) is None:
        return report
    lost += [each for each in report.findings if each.caused_by in {root.id for root in lost}]
    warnings = [replace(each, severity="warning", caused_by=missing.caused_by or missing.id) for each in lost]
    return _decide(report, [*(each for each in report.findings if each not in lost), *warnings])


def _launch_before_evaluation(run: StoredRun, report: Report, checks: Checks) -> StoredRun | None:
    """If a script's last launch only evaluated, the report is about the one before it."""
    if report.losses or not run.plan.attempt or run.is_restart(run.plan.attempt):
        return None
    findings = _of_attempt(replace(run, last=False), checks).findings
    if {each.code for each in findings if each.severity != "note"} != {"run.nothing-compared"}:
        return None
    return (earlier := run.launch(run.plan.attempt - 1)) and replace(earlier, last=True)


def _problems_of_script(run: StoredRun) -> Iterator[Problem]:
    """Of the process that started the ranks, if a watched script did."""
    if (script := run.script()) is None:
        return
    for event in Journal(script.journal, run.plan.run_id, 0):
        if isinstance(event, Unwatched):
            yield Problem("run.not-checked", event.what)
        elif isinstance(event, Crashed):
            message = f"A thread of the process that started the ranks raised {quote(event.errors[0])}"
            yield Problem("run.not-checked", message)
    if (ending := read_ending(script)) is None or (ending.status and ending.cause != "max-steps"):
        message = "The ranks have ended, and nothing records that the script which started them ended well."
        yield Problem("run.evidence-missing", message)


def _with_earlier_attempts(report: Report, run: StoredRun, checks: Checks, again: bool = False) -> Report:
    """A restart is meant to get past a crash, which becomes a warning. It undoes no wrong training or failed check."""
    findings, attempts = list(report.findings), []
    for number in range(run.plan.attempt):
        restarted = run.is_restart(number + 1)
        if (earlier := _earlier_report(run, number, checks, again)) is None:
            problem = Problem("run.evidence-missing", f"The report of attempt {number} cannot be read.")
            findings = with_problem(replace(report, findings=findings), problem).findings
            attempts.append(Attempt(number=number, verdict="incomplete", codes=["run.evidence-missing"]))
            continue
        roots = [each for each in earlier.findings if each.caused_by is None and each.severity != "note"]
        codes = {each.code: None for each in roots if each.severity == "error" or prevents_verdict(each)}
        attempts.append(Attempt(number=number, verdict=earlier.verdict, codes=list(codes), restarted=restarted))
        # A launch without a backward pass only evaluated, and so has nothing to compare.
        trained = [each for each in roots if earlier.losses or each.code != "run.nothing-compared"]
        lasting = [each for each in roots if each.severity == "error" or each.code == _CHECK_FAILED]
        for each in lasting if restarted else trained:
            if restarted and each.code.startswith("run.") and not run.plan.strict:
                each = replace(each, severity="warning")
            # A later warning or consequence with the same code must not hide an error.
            hiding = root_errors(findings) if each.severity == "error" else findings
            if all((known.code, known.tensor) != (each.code, each.tensor) for known in hiding):
                each = replace(each, id=len(findings) + 1, message=f"In attempt {number}: {each.message}")
                findings.insert(0 if each.severity == "error" else len(findings), each)
    return _decide(replace(report, earlier=attempts), findings)


def _earlier_report(run: StoredRun, number: int, checks: Checks, again: bool) -> Report | None:
    if not run.is_restart(number + 1) and (launch := run.launch(number)):
        return _of_attempt(launch, checks)
    try:
        stored = load_report(run.folder.earlier_report(number))
    except UsageError:
        return None
    return _with_own_checks_again(stored, run, checks) if again and stored.run.steps else stored


def _with_own_checks_again(stored: Report, run: StoredRun, checks: Checks) -> Report:
    """The report of a restarted attempt, with what the user's checks find now in place of what they found then."""

    def is_own(finding: Finding) -> bool:
        return finding.code == _CHECK_FAILED or finding.code.partition(".")[0] in checks.own

    size = stored.run.world_size  # an elastic job can restart with another size
    ranks = 1 if stored.run.strategy == "dp" else size
    plan = structs.replace(run.plan, attempt=stored.run.attempt, ranks=ranks, world_size=size)
    fresh = saved.resume(StoredRun(run.folder, plan, last=False), checks).finish()
    if fresh.run.steps < stored.run.steps:
        problem = Problem(_CHECK_FAILED, "Your checks cannot run, because journals are missing.", "Run it again.")
        return with_problem(stored, problem)
    return _decide(stored, [*(each for each in stored.findings if not is_own(each)), *filter(is_own, fresh.findings)])
