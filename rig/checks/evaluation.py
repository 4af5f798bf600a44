"""Runs the checks over the journals of one attempt. `judge` derives the verdict from the result."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rig.checks import heat_map, policy
from rig.checks.exits import read_exits
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.one_rank import OneRankCheck
from rig.checks.positions import RankExit
from rig.checks.ranks import RankState
from rig.checks.registry import Checks
from rig.checks.run import RunCheck
from rig.checks.summary import summarise
from rig.report.codes import CODES
from rig.report.model import CheckResult, Finding, HeatMap, RunSummary
from rig.store import reader
from rig.store.events import Loss
from rig.store.reader import Journal, Step
from rig.store.records import WATCH
from rig.store.run import StoredRun

_MOST_LOSSES = 1000
_SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Results:
    findings: list[Finding]
    """Numbered and linked to their causes, with `silence`, `promote` and `strict` applied."""
    checks: dict[str, CheckResult]
    finished: bool
    """Whether every rank ran to its end."""
    emulated: bool
    summary: RunSummary
    losses: dict[int, list[tuple[int, float | None]]]
    heat_map: HeatMap | None


def evaluate(run: StoredRun, checks: Checks) -> Results:
    journals, evaluation = run.journals(), _Evaluation(run, checks)
    evaluation.see(reader.steps(journals))
    return evaluation.results(read_exits(run, journals))


def without_journals(run: StoredRun, checks: Checks) -> Results:
    """For a run that has not begun, or whose folder cannot be read. Nothing is compared."""
    return _Evaluation(run, checks).results({})


def finds_error(run: StoredRun, checks: Checks, until: threading.Event) -> bool:
    """Follow the journals as they grow, up to the first error, their ends, or `until`."""
    journals = [Journal(each.path, each.run_id, each.rank, until) for each in run.journals()]
    evaluation = _Evaluation(run, checks)
    for step in reader.steps(journals):
        evaluation.see([step])
        if policy.has_error(run.plan, evaluation.log.raw_findings):
            return True
    return False


class _Evaluation:
    def __init__(self, run: StoredRun, registered: Checks) -> None:
        plan, folder = run.plan, run.folder
        self._plan, self._folder, self.log = plan, folder, FindingLog()
        self._ranks = {rank: RankState() for rank in range(plan.ranks)}
        self._run = RunCheck(plan, self._ranks, self.log)
        checks = {check.family: check(plan, self._ranks, self.log) for check in registered.classes}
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

    def results(self, exits: dict[int, RankExit]) -> Results:
        plan, states = self._plan, self._ranks.values()
        for check in self._checks if exits else ():
            check.finish()
        self._run.conclude(exits)
        findings = list(_numbered(list(policy.apply(plan, self.log.raw_findings))))
        return Results(
            findings=findings,
            checks={check.family: self._result(check.family, findings) for check in self._checks},
            finished=bool(exits) and self._run.ran_to_the_end,
            emulated=plan.device == "virtual" or any(state.emulated for state in states),
            summary=summarise(plan, list(states), self._folder),
            losses=self._losses,
            heat_map=heat_map.draw(self._folder, plan, findings) if exits else None,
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
