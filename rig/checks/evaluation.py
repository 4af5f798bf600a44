"""Runs the checks over the journals of one attempt. `judge` derives the verdict from the result."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from rig.checks import causes, policy
from rig.checks.check import Context, JournalCheck
from rig.checks.exits import read_exits
from rig.checks.findings import Count, Inconclusive, Key, ModuleTable, Output, RawFinding, Skip
from rig.checks.heat_map import HeatMapPainter
from rig.checks.ranks import RankState
from rig.checks.registry import Checks
from rig.checks.summary import LossCurves, summarise
from rig.checks.updates import PairedStep, updates_of
from rig.report.model import Report
from rig.store import reader
from rig.store.reader import Journal, Step
from rig.store.report import CheckResult, Finding, ModuleErrors, Skipped
from rig.store.run import StoredRun


def evaluate(run: StoredRun, checks: Checks) -> tuple[Report, bool]:
    """The report before its verdict is decided, and whether every rank ran to its end."""
    journals, evaluation = run.journals(), _Evaluation(run, checks)
    for step in reader.steps(journals):
        evaluation.see(step)
    evaluation.context.exits.update(read_exits(run, journals))
    evaluation.collect(lambda check: check.finish())
    return evaluation.report(), evaluation.context.finished


def without_journals(run: StoredRun, checks: Checks) -> Report:
    """For a run that has not begun, or whose folder cannot be read. Nothing is compared."""
    return _Evaluation(run, checks).report()


def finds_error(run: StoredRun, checks: Checks, until: threading.Event) -> bool:
    """Follow the journals as they grow, up to the first error, their ends, or `until`."""
    journals = [Journal(each.path, each.run_id, each.rank, until) for each in run.journals()]
    evaluation = _Evaluation(run, checks)
    for step in reader.steps(journals):
        evaluation.see(step)
        levels = (policy.level(run.plan, raw, checks.codes[raw.code]) for raw in evaluation.found.values())
        if "error" in levels:
            return True
    return False


class _Evaluation:
    def __init__(self, run: StoredRun, registered: Checks) -> None:
        self.context = Context(run, {rank: RankState() for rank in range(run.plan.ranks)})
        self.found: dict[Key, RawFinding] = {}
        self._codes = registered.codes
        self._compared: Counter[str] = Counter()
        self._skipped: defaultdict[str, dict[Skipped, None]] = defaultdict(dict)
        self._inconclusive: set[str] = set()
        self._modules: list[ModuleErrors] = []
        self._losses, self._heat_map = LossCurves(), HeatMapPainter(self.context.ranks)
        self._checks = [check for factory in registered.factories if (check := factory(self.context)).applies]
        self.collect(lambda check: check.start())

    def see(self, step: Step) -> None:
        paired = PairedStep(step.number, step.events, step.completed, updates_of(step))
        for rank, events in step.events.items():
            for event in events:
                self.context.ranks[rank].see(event)
        self.context.finals.see(step)
        self.context.passes.see(step)
        self.context.copies.see(paired, self.context.ranks)
        self.collect(lambda check: check.see(paired))
        self._losses.see(step)
        self._heat_map.see(paired)

    def collect(self, call: Callable[[JournalCheck], Iterable[Output]]) -> None:
        for check in self._checks:
            for output in call(check):
                if isinstance(output, Count):
                    self._compared[check.family] += output.number
                elif isinstance(output, Skip):
                    self._skip(output.family or check.family, output.what, output.reason, output.first)
                elif isinstance(output, ModuleTable):
                    self._modules = output.modules
                elif isinstance(output, Inconclusive):
                    self._inconclusive.add(output.family)
                else:
                    self.found[output.key] = self.found.get(output.key, output).merged(output)

    def report(self) -> Report:
        run, states = self.context.run, list(self.context.ranks.values())
        findings = list(causes.linked(run.plan, list(self.found.values()), self._codes))
        return Report(
            verdict="incomplete",
            findings=findings,
            checks={check.family: self._result(check.family, findings) for check in self._checks},
            emulated=run.plan.device == "virtual" or any(state.emulated for state in states),
            expect=run.plan.expect,
            run=summarise(run, states),
            losses=self._losses.by_rank,
            modules=self._modules,
            heat_map=self._heat_map.finish(findings) if self.context.exits else None,
        )

    def _skip(self, family: str, what: str, reason: str, first: bool = False) -> None:
        new, known = {Skipped(what=what, reason=reason): None}, self._skipped[family]
        if first:
            self._skipped[family] = new | known
        else:
            known.update(new)

    def _result(self, family: str, findings: Sequence[Finding]) -> CheckResult:
        own = [finding for finding in findings if finding.code.startswith(f"{family}.")]
        compared, skipped, finished = self._compared[family], self._skipped[family], self.context.finished
        if any(finding.severity == "error" for finding in own):
            return CheckResult(status="failed", compared=compared, skipped=list(skipped))
        if undecided := [finding for finding in own if self._codes[finding.code].no_verdict]:
            self._skip(family, "the run as a whole", f"see {undecided[0].code}")
        elif not finished:
            self._skip(family, "the later steps" if compared else "any step", "the run ended early")
        elif not compared and not skipped:
            self._skip(family, "any step", "the run had nothing for it to compare")
        passed = compared and finished and not undecided and family not in self._inconclusive
        return CheckResult(status="passed" if passed else "not_checked", compared=compared, skipped=list(skipped))
