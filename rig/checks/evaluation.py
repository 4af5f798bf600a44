"""Runs the checks over the journals of one attempt. `judge` derives the verdict from the result."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rig.checks import causes
from rig.checks.check import Context, JournalCheck
from rig.checks.exits import read_exits
from rig.checks.findings import Count, Inconclusive, Key, ModuleTable, Output, RawFinding, Skip
from rig.checks.heat_map import HeatMapPainter
from rig.checks.ranks import RankState
from rig.checks.registry import Checks
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.equalities import Equalities
from rig.checks.steady.finder import RepeatFinder, Repeats, may_repeat
from rig.checks.summary import LossCurves, summarise
from rig.checks.updates import PairedStep, updates_of
from rig.report.model import Report
from rig.store.packer import MOST_KEPT
from rig.store.reader import Journal
from rig.store.report import CheckResult, Finding, ModuleErrors, Skipped
from rig.store.run import StoredRun
from rig.store.steps import Progress, Step, Steps

_MOST_BYTES_KEPT = 256 << 20  # of the ends of all ranks' segments


class Evaluation:
    """Between two steps, all of its state is plain data, which `saved` stores."""

    def __init__(self, run: StoredRun, registered: Checks) -> None:
        self.context = Context(run, {rank: RankState() for rank in range(run.plan.ranks)})
        self.found: dict[Key, RawFinding] = {}
        self.progress = Progress.at_start(self.context.ranks)
        self.repeated = 0
        """The steps that repeated the one before, so that the checks did not need to see them."""
        self._codes = registered.codes
        self._compared: Counter[str] = Counter()
        self._skipped: defaultdict[str, dict[Skipped, None]] = defaultdict(dict)
        self._inconclusive: set[str] = set()
        self._modules: list[ModuleErrors] = []
        self._losses, self._heat_map = LossCurves(), HeatMapPainter(self.context.ranks)
        self._counts: Counter[str] | None = None  # of the last step that the checks saw, if a step may repeat it
        self._steady, self._repeats = False, 0  # the second: since that step
        self._around: dict[str, list[dict[int, int]]] = defaultdict(list)  # by severity: each rank's segment
        self._checks = [check for factory in registered.factories if (check := factory(self.context)).applies]
        self._collect(lambda check: check.start())

    def advance(self, journals: Sequence[Journal], live: bool = False) -> Iterator[None]:
        """Go through the journals, and yield wherever the state may be saved. `live`: they are still being written."""
        steps, finder = Steps(journals, self.progress), None
        for journal in journals:  # this spares a shared file system
            journal.segments.look_again(live * _MOST_BYTES_KEPT // len(journals))
        while True:
            if finder is None and self._steady and (finder := RepeatFinder.of(steps, self._conditions)):
                yield
            ahead = finder.look_ahead() if finder else Repeats()
            # The checks also see the last step that repeats, since they may compare the next one with it.
            if finder and ahead.count > 1:
                self._repeat(steps, finder, ahead, ahead.count - 1)
            elif (live and steps.may_go_on(ahead.awaited)) or (step := steps.next(live)) is None:
                return
            else:
                finder = None
                self._see(step)
            yield

    def finish(self) -> Report:
        """Judge the rest. The report's verdict is yet to be decided."""
        journals = self.context.run.journals()
        for _ in self.advance(journals):
            pass
        self.context.exits.update(read_exits(self.context.run, journals))
        self._collect(lambda check: check.finish())
        return self.report()

    def segments_to_keep(self) -> dict[int, list[int]]:
        """By rank: those with the first findings, and the ones before them. Errors come first."""
        places = [*self._around["error"], *self._around["warning"]]
        return {
            rank: [*dict.fromkeys(n for each in places if rank in each for n in (each[rank], each[rank] - 1) if n >= 0)]
            for rank in {rank: None for each in places for rank in each}
        }

    def _conditions(self, windows: Windows) -> Iterator[Condition]:
        yield Equalities(windows, self.context.ranks)
        yield from (condition for check in self._checks for condition in check.conditions(windows))

    def _see(self, step: Step) -> None:
        context, compared, found, skipped = self.context, self._compared.copy(), self.found.copy(), self._skips()
        resharded = set()
        for rank, events in step.events.items():
            state, earlier = context.ranks[rank], context.ranks[rank].first_updates
            for event in events:
                state.see(event)
            if state.shardings and state.first_updates > earlier:
                resharded.add(rank)
        paired = PairedStep(
            step.number, step.events, step.completed, updates_of(step), self._repeats, resharded, missing=step.missing
        )
        context.finals.see(paired)
        context.first_batches.see(paired, len(context.ranks))
        context.passes.see(paired)
        context.copies.see(paired, context.ranks)
        self._collect(lambda check: check.see(paired))
        self._losses.see(paired)
        self._heat_map.see(paired)
        new = {raw.level for key, raw in self.found.items() if key not in found or found[key].level != raw.level}
        for level in new:
            self._note_segments(level)
        counts = self._compared - compared if may_repeat(paired, context.ranks) else None
        settled = counts is not None and counts == self._counts and not new and self._skips() == skipped
        self._steady = settled and all(check.is_steady(paired) for check in self._checks)
        self._counts, self._repeats = counts, 0

    def _repeat(self, steps: Steps, finder: RepeatFinder, ahead: Repeats, count: int) -> None:
        numbers = range(self.progress.last + 1, self.progress.last + 1 + count)
        steps.skip(count, ahead.spans)
        self._repeats, self.repeated = self._repeats + count, self.repeated + count
        self._compared.update({family: count * each for family, each in (self._counts or {}).items()})
        for row in sorted(row for row in ahead.loaded if 0 <= row < count):
            self.context.passes.see(Step(numbers[row], ahead.loaded[row], frozenset()))
        for state in self.context.ranks.values():
            state.step, state.trained = numbers[-1], numbers.stop
        self._losses.repeat(numbers, finder.templates, ahead.wide)
        self._heat_map.repeat(numbers)

    def _note_segments(self, level: str) -> None:
        places = ((rank, cursor.place.recent) for rank, cursor in self.progress.cursors.items())
        segments = {rank: recent[-1].segment for rank, recent in places if recent}
        if segments and segments not in (known := self._around[level]) and len(known) < MOST_KEPT:
            known.append(segments)

    def _skips(self) -> int:
        return sum(map(len, self._skipped.values())) + len(self._inconclusive)

    def _collect(self, call: Callable[[JournalCheck], Iterable[Output]]) -> None:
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

    def report(self, running: bool = False) -> Report:
        """It leaves the state as it is."""
        run, states = self.context.run, list(self.context.ranks.values())
        findings = list(causes.linked(run.plan, list(self.found.values()), self._codes))
        return Report(
            verdict="incomplete",
            findings=findings,
            checks={check.family: self._result(check.family, findings, running) for check in self._checks},
            emulated=run.plan.device == "virtual" or any(state.emulated for state in states),
            expect=run.plan.expect,
            run=summarise(run, states),
            losses={rank: [*points] for rank, points in self._losses.by_rank.items()},
            modules=self._modules,
            heat_map=self._heat_map.finish(findings) if self.context.exits or running else None,
        )

    def _skip(self, family: str, what: str, reason: str, first: bool = False) -> None:
        new, known = {Skipped(what=what, reason=reason): None}, self._skipped[family]
        if first:
            self._skipped[family] = new | known
        else:
            known.update(new)

    def _result(self, family: str, findings: Sequence[Finding], running: bool) -> CheckResult:
        own = [finding for finding in findings if finding.code.startswith(f"{family}.")]
        compared, skipped = self._compared[family], [*self._skipped[family]]
        finished = self.context.finished and not running
        if any(finding.severity == "error" for finding in own):
            return CheckResult(status="failed", compared=compared, skipped=skipped)
        if undecided := [finding for finding in own if self._codes[finding.code].no_verdict]:
            skipped.append(Skipped(what="the run as a whole", reason=f"see {undecided[0].code}"))
        elif not finished:
            reason = "the run has not ended" if running else "the run ended early"
            skipped.append(Skipped(what="the later steps" if compared else "any step", reason=reason))
        elif not compared and not skipped:
            skipped.append(Skipped(what="any step", reason="the run had nothing for it to compare"))
        passed = compared and finished and not undecided and family not in self._inconclusive
        skipped = list(dict.fromkeys(skipped))
        return CheckResult(status="passed" if passed else "not_checked", compared=compared, skipped=skipped)
