"""Submits the cells that have no verdict: a job array for each set of resources, and then a report job."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rig.config.schema import Config, Slurm
from rig.config.sweep import Variant
from rig.errors import UsageError
from rig.launch import plans
from rig.launch.slurm import commands
from rig.report.model import Report
from rig.report.wording import count
from rig.search import manifest
from rig.search.manifest import SweepFolder
from rig.search.slurm import jobs, polling, resources, scripts
from rig.search.slurm.arrays import Batch, Submitter, array_option
from rig.search.sweeps import merging, preflight


def submit(variants: Sequence[Variant], *, alone: bool, progress: bool) -> Submitter:
    """`alone`: a single run, not a sweep. Nothing is submitted in a dry run, or if every cell has its verdict."""
    slurm = Slurm(**variants[0].config.slurm)
    sweep, wanted = preflight.prepare(variants, alone=alone, progress=progress)
    size = commands.largest_array(str(slurm.options.get("clusters", "")))
    with sweep.opened(wanted) as stored:
        require_ended(sweep)
        groups = defaultdict(list)
        for index in (open_cells := _open_cells(sweep, stored)):
            groups[tuple(resources.for_run(variants[index].config).items())].append(index)
        name = str(slurm.options.get("job-name", f"rig-{stored.id}"))
        submitter = Submitter(sweep, name, slurm)
        if not groups:
            return submitter
        sweep.slurm.mkdir(exist_ok=True)
        logs = str(sweep.slurm).replace("%", "%%")
        common: resources.Options = {"job-name": name, "open-mode": "append"}
        for requested, cells in groups.items():
            for part in (cells[first : first + size] for first in range(0, len(cells), size)):
                array = array_option(0, len(part), slurm.throttle)
                options = common | {"output": f"{logs}/%A_%a.log", "array": array} | dict(requested)
                script = sweep.slurm / f"array-{len(submitter.unsent)}.sbatch"
                _write(script, scripts.for_array(options, slurm.setup, sweep.path, part))
                submitter.unsent.append(Batch(script, options, part))
        options = common | {"output": f"{logs}/report.log"} | resources.for_report(slurm)
        _write(script := sweep.slurm / "report.sbatch", scripts.for_report(options, slurm.setup, sweep.path))
        if not slurm.dry_run:
            merging.begin(sweep, (stored.cells[index] for index in open_cells))
            submitter.submit_arrays()
            submitter.submit_report(Batch(script, options, []))
        return submitter


def run_one(config: Config, instance: plans.Instance | None, *, progress: bool) -> Report:
    """For `rig.run`, which must return a report, and so always waits."""
    if instance is not None:
        raise UsageError(
            "launcher=slurm cannot take a Workload instance, since a job reads its config from a shared folder. "
            "Give workload={'_target_': 'module.Class', ...}, or call rig.run in a script that srun starts."
        )
    if config.slurm["dry_run"]:
        raise UsageError("slurm.dry_run gives no report for rig.run to return. Use it on the command line.")
    submitter = submit([Variant({}, config)], alone=True, progress=progress)
    polling.wait(submitter.submission, progress=progress)
    return merging.of_sweep(submitter.sweep, store_reasons=True).entries[0].report


def require_ended(sweep: SweepFolder) -> None:
    """Refuse to start cells again while Slurm may still be running them."""
    if (earlier := jobs.load(sweep)) is None or shutil.which("squeue") is None:
        return
    if going := sum(not jobs.has_ended(state) for state in earlier.states().values()):
        raise UsageError(
            f"out: Slurm still has {count(going, 'cell')} of the sweep in {sweep.path}. "
            f"Wait for them, or cancel them with `{earlier.cancel_command}`."
        )


def _open_cells(sweep: SweepFolder, stored: manifest.Manifest) -> list[int]:
    """Cells that were deferred last time come first, so that cells which never get a verdict cannot starve them."""
    earlier = jobs.load(sweep)
    turn = {cell: number for number, cell in enumerate(earlier.deferred if earlier else [])}
    cells = [index for index, cell in enumerate(stored.cells) if not sweep.has_verdict(cell)]
    return sorted(cells, key=lambda index: turn.get(index, len(turn)))


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
