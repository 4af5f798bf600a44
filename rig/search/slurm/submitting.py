"""Submits a sweep's open cells: one job array for each shape, and a report job that follows them."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rig.config.schema import Slurm
from rig.config.sweep import Variant
from rig.errors import CannotStart, UsageError
from rig.launch.slurm import commands
from rig.report.wording import count
from rig.search.slurm import jobs, scripts
from rig.search.slurm.sending import Batch, Sender, array_option
from rig.search.slurm.shapes import Options, Shape, report_options
from rig.search.sweeps import manifest, merging, vetting
from rig.search.sweeps.manifest import SweepFolder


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
    size = commands.largest_array(str(slurm.options.get("clusters", "")))
    with sweep.opened(wanted) as stored:
        require_ended(sweep)
        by_shape: dict[Shape, list[int]] = defaultdict(list)
        for index in _open_cells(sweep, stored):
            by_shape[shapes[index]].append(index)
        if not by_shape:
            return Outcome()
        sweep.slurm.mkdir(exist_ok=True)
        logs = str(sweep.slurm).replace("%", "%%")
        common: Options = {"job-name": f"rig-{stored.id}", "open-mode": "append"}
        outcome = Outcome()
        for shape, cells in by_shape.items():
            for part in (cells[first : first + size] for first in range(0, len(cells), size)):
                array = array_option(0, len(part), slurm.throttle)
                options = common | {"output": f"{logs}/{jobs.LOG_PATTERN}", "array": array} | resources[shape]
                batch = Batch(sweep.slurm / f"array-{len(outcome.batches)}.sbatch", options, part)
                _write(batch.script, scripts.for_array(options, slurm.setup, sweep.path, part))
                outcome.batches.append(batch)
        options = common | {"output": f"{logs}/report.log"} | report_options(slurm)
        closing = Batch(sweep.slurm / "report.sbatch", options, [])
        _write(closing.script, scripts.for_report(closing.options, slurm.setup, sweep.path))
        if slurm.dry_run:
            return outcome
        merging.begin(sweep, (stored.cells[index] for cells in by_shape.values() for index in cells))
        return _send(sweep, outcome.batches, closing, slurm)


def require_ended(sweep: SweepFolder) -> None:
    """Refuse to start cells again while Slurm may still be running them."""
    if (earlier := jobs.load(sweep)) is None or shutil.which("squeue") is None:
        return
    if going := sum(not jobs.has_ended(state) for state in earlier.states().values()):
        raise UsageError(
            f"out: Slurm still has {count(going, 'cell')} of the sweep in {sweep.path}. "
            f"Wait for them, or end them with `{earlier.cancel_command}`."
        )


def _send(sweep: SweepFolder, batches: Sequence[Batch], closing: Batch, slurm: Slurm) -> Outcome:
    sender = Sender(sweep, str(closing.options["job-name"]), batches, slurm.throttle)
    sender.send_arrays(wait=slurm.wait)
    outcome = Outcome(sender.sent, sender.submission)
    try:
        sender.send_report(closing)
    except (UsageError, CannotStart) as error:  # as by a partition that takes no job without GPUs
        outcome.report_refusal = str(error)
    return outcome


def _open_cells(sweep: SweepFolder, stored: manifest.Manifest) -> list[int]:
    """Those that found no room last time come first, so that cells which never get a verdict cannot keep them out."""
    earlier = jobs.load(sweep)
    turn = {cell: number for number, cell in enumerate(earlier.deferred if earlier else [])}
    cells = [index for index, cell in enumerate(stored.cells) if not sweep.has_verdict(cell)]
    return sorted(cells, key=lambda index: turn.get(index, len(turn)))


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
