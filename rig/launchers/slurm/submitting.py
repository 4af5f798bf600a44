"""Submits a sweep's open cells: one job array for each shape, and a report job that follows them."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rig.config.schema import Slurm
from rig.config.sweep import Variant
from rig.errors import UsageError
from rig.launchers.slurm import commands, jobs, scripts
from rig.launchers.slurm.shapes import Options, Shape, report_options
from rig.launchers.sweeps import manifest, merging, vetting
from rig.launchers.sweeps.manifest import SweepFolder
from rig.report.wording import count
from rig.training.assignment import CannotStart


@dataclass(frozen=True)
class Batch:
    script: Path
    options: Options
    cells: list[int]


@dataclass
class Outcome:
    batches: list[Batch] = field(default_factory=list)
    """Empty if every cell has its verdict."""
    submission: jobs.Submission | None = None
    report_refusal: str | None = None


def submit(sweep: SweepFolder, variants: Sequence[Variant], *, alone: bool, progress: bool) -> Outcome:
    slurm = Slurm(**variants[0].config.slurm)
    vetting.require_no_outside_launch("launcher=slurm")
    if "\\" in str(sweep.path):
        raise UsageError(f"out: Slurm cannot write logs to a path with a backslash, as {sweep.path} has.")
    if not slurm.dry_run:
        commands.require_sbatch()
    wanted = manifest.describe(variants, alone=alone)
    sweep.require_fit(wanted)
    vetting.vet(variants, progress=progress)
    shapes = [Shape.of(variant.config, slurm) for variant in variants]
    resources = {shape: shape.options(slurm) for shape in shapes}
    size = commands.largest_array()
    with sweep.opened(wanted) as stored:
        require_ended(sweep)
        by_shape: dict[Shape, list[int]] = defaultdict(list)
        for index, cell in enumerate(stored.cells):
            if not sweep.has_verdict(cell):
                by_shape[shapes[index]].append(index)
        if not by_shape:
            return Outcome()
        sweep.slurm.mkdir(exist_ok=True)
        logs = str(sweep.slurm).replace("%", "%%")
        common: Options = {"job-name": f"rig-{stored.id}", "open-mode": "append"}
        outcome = Outcome()
        for shape, cells in by_shape.items():
            for part in (cells[first : first + size] for first in range(0, len(cells), size)):
                array = f"0-{len(part) - 1}" + (f"%{slurm.throttle}" if slurm.throttle else "")
                options = common | {"output": f"{logs}/{jobs.LOG_PATTERN}", "array": array} | resources[shape]
                batch = Batch(sweep.slurm / f"array-{len(outcome.batches)}.sbatch", options, part)
                _write(batch.script, scripts.for_array(options, slurm.setup, sweep.path, part))
                outcome.batches.append(batch)
        options = common | {"output": f"{logs}/report.log"} | report_options(slurm)
        closing = Batch(sweep.slurm / "report.sbatch", options, [])
        _write(closing.script, scripts.for_report(closing.options, slurm.setup, sweep.path))
        if not slurm.dry_run:
            merging.begin(sweep, (stored.cells[index] for cells in by_shape.values() for index in cells))
            _send(sweep, outcome, closing, in_turn=slurm.throttle is not None)
        return outcome


def require_ended(sweep: SweepFolder) -> None:
    """Refuse to start cells again while Slurm may still be running them."""
    if (earlier := jobs.load(sweep)) is None or shutil.which("squeue") is None:
        return
    if going := sum(not jobs.has_ended(state) for state in earlier.states().values()):
        raise UsageError(
            f"out: Slurm still has {count(going, 'cell')} of the sweep in {sweep.path}. "
            f"Wait for them, or end them with `scancel {' '.join(earlier.jobs)}`."
        )


def _send(sweep: SweepFolder, outcome: Outcome, closing: Batch, in_turn: bool) -> None:
    """A throttle holds for one array, so with `in_turn` each waits for the one before."""
    submission = jobs.Submission(name=str(closing.options["job-name"]))
    try:
        for batch in outcome.batches:
            job, submission.cluster = _sbatch(batch, after=submission.jobs[-1:] if in_turn else [])
            submission.arrays.append(jobs.Array(job=job, cells=batch.cells))
            jobs.store(sweep, submission)
    except BaseException:
        commands.scancel(submission.jobs, submission.cluster)  # all or nothing
        raise
    try:
        submission.report_job = _sbatch(closing, after=submission.jobs)[0]
    except (UsageError, CannotStart) as error:  # as by a partition that takes no job without GPUs
        outcome.report_refusal = str(error)
    jobs.store(sweep, submission)
    outcome.submission = submission


def _sbatch(batch: Batch, after: list[str]) -> tuple[str, str | None]:
    options = dict(batch.options)
    if after:  # afterok would leave the job waiting for ever once a cell has failed
        options["dependency"] = f"afterany:{':'.join(after)}"
    # The script has the options too, but SBATCH_* variables would override those.
    try:
        return commands.sbatch([*scripts.arguments(options), str(batch.script)])
    except UsageError as error:
        raise UsageError(f"sbatch refused {batch.script}: {error}") from None


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
