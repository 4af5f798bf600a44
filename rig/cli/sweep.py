"""`--multirun`, and `launcher=slurm`."""

import shlex
from collections.abc import Sequence

from rig.cli import output, report
from rig.config.schema import Config, Slurm
from rig.config.sweep import Variant
from rig.errors import CannotStart
from rig.launch import plans
from rig.report.model import Report
from rig.report.terminal import outcome, printable
from rig.report.wording import count
from rig.search.slurm import submitting, waiting
from rig.search.sweeps import manifest, merging, running, vetting
from rig.search.sweeps.manifest import Cell, SweepFolder
from rig.store.folder import RunFolder


def run(variants: Sequence[Variant]) -> int:
    config = variants[0].config
    sweep = SweepFolder(RunFolder.at(config.out, "sweep").path)
    if config.launcher == "slurm":
        return _submit(sweep, variants, alone=False)
    vetting.require_no_outside_launch("--multirun")
    wanted = manifest.describe(variants)
    sweep.require_fit(wanted)
    vetting.vet(variants, progress=output.wants_progress())
    with sweep.opened(wanted) as stored:
        submitting.require_ended(sweep)
        cells = [cell for cell in stored.cells if not sweep.has_verdict(cell)]
        if kept := len(stored.cells) - len(cells):
            output.say(f"Keeping the verdicts of {count(kept, 'cell')}.")
        numbers = {cell.folder: number for number, cell in enumerate(cells, start=1)}

        def ended(cell: Cell, result: Report) -> None:
            output.say(f"[{numbers[cell.folder]}/{len(cells)}] {cell.folder}: {outcome(result)}")

        running.run_all(sweep, cells, config.launcher, ended, output.wants_progress())
        output.say("")
        return report.present(merging.of_sweep(sweep, settle=True), sweep.path)


def submit_one(config: Config) -> int:
    return _submit(SweepFolder(RunFolder.at(config.out, plans.name_of(config)).path), [Variant({}, config)], alone=True)


def _submit(sweep: SweepFolder, variants: Sequence[Variant], alone: bool) -> int:
    slurm, later = Slurm(**variants[0].config.slurm), printable(f"rig report {shlex.quote(str(sweep.path))}")
    result = submitting.submit(sweep, variants, alone=alone, progress=output.wants_progress())
    if slurm.dry_run:
        for batch in result.batches:
            output.say(printable(f"==> {batch.script} <==\n{batch.script.read_text('utf-8', 'replace')}"))
        cells = sum(len(batch.cells) for batch in result.batches)
        output.say(
            f"Dry run: {count(cells, 'cell')} in {count(len(result.batches), 'job array')}. Nothing was submitted."
        )
        return 0
    if (submission := result.submission) is not None:
        for array, batch in zip(submission.arrays, result.batches, strict=True):
            output.say(printable(f"Submitted job {array.job}: {count(len(array.cells), 'cell')}, {batch.script}"))
        if submission.report_job:
            output.say(f"Submitted job {submission.report_job}: the report")
        else:
            output.complain(printable(f"rig: the cells will run, but no report job follows. {result.report_refusal}"))
        if not slurm.wait:
            output.say(f"There is no verdict yet. For it, run: {later}")
            return 0
        try:
            waiting.wait(submission, progress=output.wants_progress())
        except KeyboardInterrupt:
            cancel = submission.cancel_command
            raise CannotStart(f"the jobs go on. End them with `{cancel}`, or see them with `{later}`.") from None
    return report.present(merging.of_sweep(sweep, settle=True), sweep.path)
