"""`--multirun`, and `launcher=slurm`."""

import shlex
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from rig.cli import output, report
from rig.config.sweep import Variant, expand
from rig.errors import CannotStart
from rig.launch import interrupts
from rig.report.terminal import outcome
from rig.report.wording import count
from rig.search.slurm import polling
from rig.search.sweeps import merging, preflight, running, submitting
from rig.text import printable


def run(overrides: Sequence[str], config_dirs: Sequence[Path]) -> int:
    variants = _runnable(expand(overrides, config_dirs))
    if (launcher := variants[0].config.launcher) == "slurm":
        return submit(variants, alone=False)
    sweep, wanted = preflight.prepare(variants, alone=False, progress=output.wants_progress())
    with sweep.opened(wanted) as stored:
        submitting.require_ended(sweep)
        cells = [cell for cell in stored.cells if not sweep.has_verdict(cell)]
        if kept := len(stored.cells) - len(cells):
            output.say(f"Keeping the verdicts of {count(kept, 'cell')}.")
        with interrupts.deferred() as signals:
            if cells:
                merging.begin(sweep, cells)
            for number, cell in enumerate(cells, start=1):
                if signals:
                    break
                sweep.clear(cell)
                result = running.run_cell(sweep, cell, launcher, output.wants_progress())
                output.say(f"[{number}/{len(cells)}] {cell.folder}: {outcome(result)}")
        output.say("")
        return report.present(merging.of_sweep(sweep, store_reasons=True), sweep.path)


def _runnable(variants: list[Variant]) -> list[Variant]:
    """TorchRec is optional, so `+scenario=glob(*)` must work without it. `slurm.setup` may provide it."""

    def needs_torchrec(variant: Variant) -> bool:
        config = variant.config
        by_scenario = variant.by_glob and config.strategy == "torchrec" and "strategy" not in config.explicit
        return by_scenario and not (config.launcher == "slurm" and config.slurm["setup"])

    kept = [each for each in variants if not needs_torchrec(each)]
    if not 0 < len(kept) < len(variants) or find_spec("torchrec"):
        return variants
    names = dict.fromkeys(each.settings["scenario"] for each in variants if needs_torchrec(each))
    output.complain(f"rig: TorchRec is not installed, so the sweep leaves out {', '.join(names)}.")
    return kept


def submit(variants: Sequence[Variant], *, alone: bool) -> int:
    result = submitting.submit(variants, alone=alone, progress=output.wants_progress())
    slurm, sweep, submission = variants[0].config.slurm, result.sweep, result.submission
    if slurm["dry_run"]:
        for batch in result.unsent:
            output.say(printable(f"==> {batch.script} <==\n{batch.script.read_text('utf-8', 'replace')}"))
        cells = count(sum(len(batch.cells) for batch in result.unsent), "cell")
        output.say(f"Dry run: {cells} in {count(len(result.unsent), 'job array')}. Nothing was submitted.")
        return 0
    if result.sent:
        for array, batch in zip(submission.arrays, result.sent, strict=True):
            output.say(printable(f"Submitted job {array.job}: {count(len(array.cells), 'cell')}, {batch.script}"))
        if submission.report_job:
            output.say(f"Submitted job {submission.report_job}: the report")
        else:
            output.complain(printable(f"rig: the cells will run, but no report job follows. {result.report_refusal}"))
        later = printable(f"rig report {shlex.quote(str(sweep.path))}")
        if not slurm["wait"]:
            output.say(f"There is no verdict yet. To get it, run: {later}")
            return 0
        try:
            polling.wait(submission, progress=output.wants_progress())
        except KeyboardInterrupt:
            cancel = submission.cancel_command
            raise CannotStart(f"the jobs continue. Cancel them with `{cancel}`, or see them with `{later}`.") from None
    return report.present(merging.of_sweep(sweep, store_reasons=True), sweep.path)
