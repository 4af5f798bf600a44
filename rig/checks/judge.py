"""From a run's folder to its report."""

from collections.abc import Iterable, Iterator, Sequence

from rig.checks import policy
from rig.checks.check import Check
from rig.checks.data import DataCheck
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.gradient import GradientCheck
from rig.checks.one_rank import OneRankCheck
from rig.checks.parity import ParityCheck
from rig.checks.placement import PlacementCheck
from rig.checks.positions import RankExit, read_idle
from rig.checks.ranks import RankState
from rig.checks.reduction import ReductionCheck
from rig.checks.run import RunCheck
from rig.checks.step import StepCheck
from rig.checks.summary import summarise
from rig.errors import UsageError
from rig.journal import reader, records
from rig.journal.events import Loss
from rig.journal.folder import RankFolder, RunFolder
from rig.journal.reader import Journal, Step
from rig.journal.records import WATCH, Ending, Plan
from rig.report import storage
from rig.report.codes import CODES
from rig.report.model import CheckResult, Finding, Report, Verdict

CHECKS: tuple[type[Check], ...] = (PlacementCheck, GradientCheck, ReductionCheck, StepCheck, DataCheck, ParityCheck)
_MOST_LOSSES = 1000
_SEVERITIES = ("error", "warning", "note")


def judge(folder: RunFolder, plan: Plan, attempt: int = 0) -> Report:
    if not plan.ranks:  # as for a watched script that has yet to start them
        return without_evidence(folder, plan, "run.evidence-missing", "No rank has begun to train.")
    folders = {rank: folder.rank(attempt, rank) for rank in range(plan.ranks)}
    journals = [Journal(each.journal, plan.run_id, rank) for rank, each in folders.items()]
    judgement = Judgement(plan, folder)
    judgement.see(reader.steps(journals))
    exits = {journal.rank: _read_exit(folders[journal.rank], journal, journals[0]) for journal in journals}
    return judgement.report(exits)


def without_evidence(folder: RunFolder, plan: Plan, code: str, message: str) -> Report:
    """The report of a run that has not ended, or could not be judged."""
    judgement = Judgement(plan, folder)
    judgement.log.add(RawFinding(code, message))
    return judgement.report({})


class Judgement:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder, self.log = plan, folder, FindingLog()
        self._ranks = {rank: RankState() for rank in range(plan.ranks)}
        self._run = RunCheck(plan, self._ranks, self.log)
        checks = {check.family: check(plan, self._ranks, self.log) for check in CHECKS}
        if plan.strategy == WATCH:  # a script has no references
            checks["parity"] = OneRankCheck(plan, self._ranks, self.log, folder)
        self._checks = [*checks.values(), self._run]
        for family in checks if plan.every > 1 else ():
            self.log.skip(family, "the steps in between", f"one step in {plan.every} was checked")
        self._losses: dict[int, list[tuple[int, float | None]]] = {}
        self._stride = 1

    def see(self, steps: Iterable[Step]) -> None:
        for step in steps:
            for rank, events in step.events.items():
                for event in events:
                    self._ranks[rank].see(event)
            for check in self._checks:
                check.see(step)
            self._keep_losses(step)

    def report(self, exits: dict[int, RankExit]) -> Report:
        plan, states = self._plan, self._ranks.values()
        for check in self._checks if exits else ():
            check.finish()
        self._run.conclude(exits)
        findings = list(_numbered(list(policy.apply(plan, self.log.raw_findings))))
        if exits and (unmet := list(self._unmet(findings))):
            raw_findings = [*self.log.raw_findings, *unmet]
            findings = list(_numbered(list(policy.apply(plan, raw_findings))))
        faults = {each.code for each in findings if each.severity == "error" and each.caused_by is None}
        undecided = any(CODES[each.code].no_verdict for each in findings)
        verdict: Verdict = "fail" if faults else "incomplete" if undecided else "pass"
        return Report(
            verdict=verdict,
            expected=bool(faults) and faults == set(plan.expect) and not undecided,
            emulated=plan.device == "virtual" or any(state.emulated for state in states),
            findings=findings,
            checks={check.family: self._result(check.family, findings) for check in self._checks},
            expect=plan.expect,
            run=summarise(plan, list(states), self._folder),
            losses=self._losses,
        )

    def _unmet(self, findings: Sequence[Finding]) -> Iterator[RawFinding]:
        """The required families that were not checked. `--parity` needs no second reason where there is an error."""
        if any(CODES[each.code].no_verdict for each in findings) or not self._run.ran_to_the_end:
            return
        plan, failed = self._plan, any(each.severity == "error" for each in findings)
        implied = ["parity"] if plan.strategy == WATCH and plan.parity and not failed else []
        for family in dict.fromkeys([*plan.require, *implied]):
            if (result := self._result(family, findings)).status == "not_checked":
                reasons = (f"{each.what}: {each.reason}" for each in result.skipped)
                yield RawFinding(
                    "run.not-checked", "\n".join([f"{family} is required, and was not checked.", *reasons])
                )

    def _keep_losses(self, step: Step) -> None:
        """Every `_stride`th loss and the latest, with the stride doubled whenever there are too many."""
        totals: dict[int, float | None] = {}
        for rank, loss in step.of(Loss):
            earlier = totals.get(rank, 0.0) if loss.accumulated else 0.0
            totals[rank] = None if earlier is None or loss.value is None else earlier + loss.value
        for rank, total in totals.items():
            losses = self._losses.setdefault(rank, [])
            if len(losses) > 1 and losses[-1][0] % self._stride:
                losses.pop()
            losses.append((step.number, total))
            if len(losses) > _MOST_LOSSES:
                self._stride *= 2
                for series in self._losses.values():
                    series[1:-1] = [point for point in series[1:-1] if point[0] % self._stride == 0]

    def _result(self, family: str, findings: Sequence[Finding]) -> CheckResult:
        own = [finding for finding in findings if finding.code.startswith(f"{family}.")]
        compared = self.log.compared[family]
        if any(finding.severity == "error" for finding in own):
            return CheckResult(status="failed", compared=compared, skipped=list(self.log.skipped[family]))
        finished = all(state.finished for state in self._ranks.values())
        if undecided := [finding for finding in own if CODES[finding.code].no_verdict]:
            self.log.skip(family, "the run as a whole", f"see {undecided[0].code}")
        elif not finished:
            self.log.skip(family, "the later steps" if compared else "any step", "the run ended early")
        elif not compared and not self.log.skipped[family]:
            self.log.skip(family, "any step", "the run had nothing for it to compare")
        passed = compared and finished and not undecided and family not in self.log.incomplete_families
        skipped = list(self.log.skipped[family])
        return CheckResult(status="passed" if passed else "not_checked", compared=compared, skipped=skipped)


def _numbered(raw_findings: list[RawFinding]) -> Iterator[Finding]:
    """Causes first, errors before warnings and the earlier before the later, each followed by its consequences."""

    def when(raw: RawFinding) -> tuple[int, float]:
        return -1 if raw.step is None else raw.step, raw.time

    def place(raw: RawFinding) -> tuple[object, ...]:
        root = raw.root
        importance = _SEVERITIES.index(root.level), not CODES[root.code].no_verdict
        return *importance, *when(root), order[root], raw is not root, *when(raw)

    order = {raw: index for index, raw in enumerate(raw_findings)}
    ids = {raw: number for number, raw in enumerate(sorted(raw_findings, key=place), start=1)}
    for raw, number in ids.items():
        yield Finding(
            id=number,
            caused_by=None if raw.cause is None else ids[raw.root],
            code=raw.code,
            severity=raw.level,
            step=raw.step,
            ranks=raw.ranks,
            tensor=raw.tensor,
            where=raw.where,
            message=raw.message,
            fix=CODES[raw.code].fix_for(raw.tensor, raw.case),
        )


def _read_exit(folder: RankFolder, journal: Journal, first: Journal) -> RankExit:
    problem, ending = journal.problem, None
    if None not in (journal.algorithm, first.algorithm) and journal.algorithm != first.algorithm:
        problem = f"its fingerprints are {journal.algorithm}, and rank 0's are {first.algorithm}"
    try:
        ending = storage.load(folder.ending, Ending, records.FORMAT, "the record of a rank's end")
    except UsageError as error:
        problem = problem or (str(error).rstrip(".") if folder.ending.exists() else "nothing records how it ended")
    if ending is not None and ending.run_id != journal.run_id:
        problem, ending = f"the record of its end is that of run {ending.run_id}", None
    output = reader.tail(folder.log, 1000).decode(errors="replace").strip().splitlines()
    stack = reader.tail(folder.stack, 1 << 16).decode(errors="replace")
    return RankExit(ending, problem, stack, output[-1].strip() if output else "", read_idle(folder))
