"""`hunt=true`: an ordinary run, then a short one for each edge case, until one fails."""

import json
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from rig.checks import judge
from rig.checks.judge import Problem
from rig.config.hunt_case import Case
from rig.config.schema import Config
from rig.errors import UsageError
from rig.launch import attempts, interrupts, plans, verdicts
from rig.launch import progress as bars
from rig.launch.plans import Instance
from rig.launch.workload import Caller, save_config
from rig.report.model import Report
from rig.search import hunt_cases
from rig.store.folder import RunFolder, encode, missing_folders, write_atomically
from rig.store.measurements import Rewritten
from rig.store.reader import Journal
from rig.store.records import Plan
from rig.store.report import CheckResult, Finding, Skipped
from rig.store.run import load_plan

_SHRINKING_RUNS = 40
_SHRINKING_STALLS = 3  # each takes a whole `timeout`


class _Interrupted(BaseException):
    """Hypothesis would take an Exception for a failure to shrink."""


@dataclass(frozen=True)
class _Outcome:
    report: Report
    folder: RunFolder
    tables: list[Rewritten]

    @property
    def fault(self) -> Finding | None:
        return next(iter(judge.root_errors(self.report.findings)), None)


def run(
    config: Config,
    instance: Instance | None,
    caller: Caller,
    run_once: Callable[[Config, Instance | None, Caller], Report],
) -> Report:
    folder = RunFolder.at(config.out, plans.name_of(config, instance))
    ordinary = replace(config, hunt=False)
    with interrupts.deferred(reraise=caller.embedded) as arrived:
        missing = missing_folders(folder.path)
        plan = attempts.begin(folder, plans.plan(config, instance), partial(save_config, config))
        scratch = folder.attempt(plan.attempt) / "hunt"

        def once(own: Config, name: str) -> _Outcome:
            out = RunFolder(scratch / name)
            report = run_once(replace(own, out=str(out.path)), instance, Caller(embedded=caller.embedded))
            if arrived:
                raise _Interrupted
            return _Outcome(report, out, _rewritten(out))

        try:
            report = _move_evidence(_Hunt(ordinary, once, instance is not None).search(caller.progress), folder, plan)
        except _Interrupted:
            report = verdicts.without_verdict(folder, plan, "run.killed", "The hunt was interrupted.")
        except Exception as error:
            if not scratch.exists() and not plan.attempt:  # the input was refused, and the folder must stay free
                folder.release(missing)
                raise
            if not isinstance(error, OSError | UsageError):
                raise
            report = verdicts.without_verdict(folder, plan, "run.evidence-missing", f"The hunt cannot go on: {error}")
        shutil.rmtree(scratch, ignore_errors=True)
        report = verdicts.conclude(folder, report)
    caller.announce(report)
    return report


class _Hunt:
    def __init__(self, config: Config, run: Callable[[Config, str], _Outcome], has_instance: bool) -> None:
        self._config, self._run, self._has_instance = config, run, has_instance
        self._tried: dict[tuple[Case, int], _Outcome] = {}
        self._longer: dict[int, Finding | None] = {}  # the fault of an ordinary run of so many steps
        self._skipped: list[Skipped] = []
        self._compared = 0

    def search(self, progress: bool) -> _Outcome:
        """The run that the report is about: the smallest that fails, or else the ordinary one."""
        config = self._config
        ordinary = self._run(config, "ordinary")
        if ordinary.report.verdict != "pass":
            return self._concluded(ordinary, "the run with ordinary batches did not pass")
        first = hunt_cases.first(config.seed)
        if not (tables := self._try(first, first.steps).tables):
            return self._concluded(ordinary, "the model calls no Embedding or EmbeddingBag module")
        cases = [first, *hunt_cases.further(tables, config.world_size, config.seed)]
        with bars.bar("case", len(cases), lambda: len(self._tried), wanted=progress) as update:
            for case in cases:
                outcome = self._try(case, case.steps)
                if outcome.fault is not None and self._fails_without_the_case(case, outcome.fault):
                    continue
                if outcome.fault is not None:
                    self._compared += 1
                    return self._concluded(self._smallest(case, outcome.fault, [each.table for each in tables]))
                if (unfinished := self._note(case, outcome, ordinary.report.checks["parity"].skipped)) is not None:
                    return self._concluded(self._labelled(case, case.steps), unfinished)
                update()
        return self._concluded(ordinary)

    def _try(self, case: Case, steps: int) -> _Outcome:
        if (case, steps) not in self._tried:
            own = replace(self._config, hunt_case=str(case), steps=steps, resume=None, resume_world_size=None)
            self._tried[case, steps] = self._run(own, f"case-{len(self._tried)}")
        return self._tried[case, steps]

    def _fails_without_the_case(self, case: Case, fault: Finding) -> bool:
        """A case can take more steps than the ordinary run, and a schedule or a data set may end with that."""
        steps = case.steps if fault.step is None else fault.step + 1
        if steps <= self._config.steps:
            return False
        if steps not in self._longer:
            self._longer[steps] = self._run(
                replace(self._config, steps=steps, resume=None, resume_world_size=None), f"ordinary-{steps}"
            ).fault
        if (usual := self._longer[steps]) is None or usual.code != fault.code:
            return False
        reason = f"within {steps} steps, ordinary batches end in {fault.code} too"
        self._skipped.append(Skipped(what=f"{case} to its end", reason=reason))
        return True

    def _note(self, case: Case, outcome: _Outcome, usual: list[Skipped]) -> str | None:
        """Count a case that did not fail. Returns why the hunt has no verdict, if it has none."""
        undecided = [each.code for each in outcome.report.findings if judge.prevents_verdict(each)]
        if undecided:
            return f"{case} ended with {undecided[0]}"
        if outcome.tables:
            self._compared += 1
            own = outcome.report.checks["parity"].skipped
            unusual = (each for each in own if each.what != "global batch" and each not in usual)
            self._skipped += [replace(each, what=f"{each.what} in the case {case}") for each in unusual]
        else:
            self._skipped.append(Skipped(what=str(case), reason="it applies to none of the model's lookups"))
        return None

    def _smallest(self, found: Case, fault: Finding, tables: list[str]) -> _Outcome:
        limit = len(self._tried) + (_SHRINKING_STALLS if fault.code == "run.stall" else _SHRINKING_RUNS)

        def fails(case: Case, steps: int) -> bool:
            if (case, steps) not in self._tried and len(self._tried) >= limit:
                return False
            return (own := self._try(case, steps).fault) is not None and own.code == fault.code

        at, steps = fault.step or 0, found.steps
        alone = replace(found, ids=found.count_at(at))
        shorter = ((case, n) for case, n in ((alone, 1), (alone, 3), (found, at + 1)) if n <= steps and fails(case, n))
        found, steps = next(shorter, (found, steps))
        config = self._config
        small = hunt_cases.shrunk(found, tables, config.world_size, config.seed, lambda case: fails(case, steps))
        return self._labelled(small, steps)

    def _labelled(self, case: Case, steps: int) -> _Outcome:
        outcome = self._try(case, steps)
        prefix = f"The hunt's case: {case.describe('replica' if self._config.strategy == 'dp' else 'rank')}."
        findings = [
            replace(each, message=f"{prefix}\n{each.message}") if each is outcome.fault else each
            for each in outcome.report.findings
        ]
        summary = replace(outcome.report.run, command=self._command(case, steps))
        return replace(outcome, report=replace(outcome.report, findings=findings, run=summary))

    def _command(self, case: Case, steps: int) -> str:
        config = self._config
        own: dict[str, object] = {"steps": steps, "hunt_case": str(case)}
        if "hunt" not in config.explicit:  # a scenario's file set it
            own["hunt"] = False
        if config.resume is not None:
            own["resume"] = None
        if config.resume_world_size is not None:
            own["resume_world_size"] = None
        dropped = ("hunt", "resume", "out", *own)
        if self._has_instance:
            keys = {key: value for key, value in config.values().items() if key in config.explicit}
            keys = {key: value for key, value in keys.items() if key not in dropped}
            named = {"scenario": config.scenario} if config.scenario else {}
            return f"rig.run(workload, {', '.join(f'{key}={value!r}' for key, value in (named | keys | own).items())})"
        kept = [each for each in config.overrides if each.lstrip("+~").partition("=")[0] not in dropped]
        added = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in own.items()]
        return f"python -m rig {shlex.join([*kept, *added])}"

    def _concluded(self, outcome: _Outcome, unchecked: str | None = None) -> _Outcome:
        skipped = [*self._skipped, *([Skipped(what="the edge cases", reason=unchecked)] if unchecked else [])]
        result = CheckResult(
            status="not_checked" if unchecked or not self._compared else "failed" if outcome.fault else "passed",
            compared=self._compared,
            skipped=skipped,
        )
        report = replace(outcome.report, checks={**outcome.report.checks, "hunt": result})
        if report.verdict == "pass" and result.status == "not_checked":
            message = f"The hunt compared nothing: {unchecked or 'no case applies to the model'}."
            report = judge.with_problem(report, Problem("run.not-checked", message))
        return replace(outcome, report=report)


def _rewritten(folder: RunFolder) -> list[Rewritten]:
    plan = load_plan(folder)
    journals = (Journal(folder.rank(0, rank).journal, plan.run_id, rank) for rank in range(plan.ranks))
    tables = {event.table: event for journal in journals for event in journal if isinstance(event, Rewritten)}
    return [tables[name] for name in sorted(tables)]


def _move_evidence(outcome: _Outcome, folder: RunFolder, plan: Plan) -> Report:
    """Move one run's evidence to where the hunt's report says that it is."""
    for evidence in outcome.folder.attempt(0).glob("*"):
        evidence.rename(folder.attempt(plan.attempt) / evidence.name)
    report, own = outcome.report, load_plan(outcome.folder)
    write_atomically(folder.plan, encode(structs.replace(own, attempt=plan.attempt, requeues=plan.requeues)))
    return replace(report, run=replace(report.run, out=str(folder.path), attempt=plan.attempt))
