"""Waits for submitted cells."""

import sys
import time

from rig.config.schema import Config
from rig.config.sweep import Variant
from rig.errors import UsageError
from rig.journal.folder import RunFolder
from rig.launchers import plans
from rig.launchers.progress import bar
from rig.launchers.slurm import endings, jobs, submitting
from rig.launchers.sweeps import merging
from rig.launchers.sweeps.manifest import SweepFolder
from rig.report.model import Report
from rig.training.assignment import CannotStart

_LONGEST_PAUSE_SECONDS = 15.0  # each question is load on a controller that everybody shares
_PATIENCE_SECONDS = 600.0  # with a controller that does not answer


def wait(submission: jobs.Submission, *, progress: bool) -> None:
    """A job that is held or over a limit is waited for too, since somebody may mend it. That is said once."""
    tasks, total, done = submission.tasks, len(submission.tasks), 0
    told: set[str] = set()
    began = answered = time.monotonic()
    with bar("cell", total, lambda: done, wanted=progress) as update:
        while done < total:
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 0.5 + (time.monotonic() - began) / 20))
            try:
                states = submission.states()
            except CannotStart:
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise
                continue
            done, answered = sum(map(jobs.has_ended, states.values())), time.monotonic()
            for cell, state in states.items():
                if state and state.obstacle and state.obstacle not in told:
                    told.add(state.obstacle)
                    print(f"rig: {endings.obstacle(tasks[cell], state.obstacle)}", file=sys.stderr, flush=True)
            update()


def run_one(config: Config, instance: plans.Instance | None, *, progress: bool) -> Report:
    """For `rig.run`, which must return a report, and so always waits."""
    if instance is not None:
        raise UsageError(
            "launcher=slurm cannot take a Workload instance, since a job reads its config from a shared folder. "
            "Give workload={'_target_': 'module.Class', ...}, or call rig.run in a script that srun starts."
        )
    if config.slurm["dry_run"]:
        raise UsageError("slurm.dry_run gives no report for rig.run to return. Use it on the command line.")
    sweep = SweepFolder(RunFolder.at(config.out, plans.name_of(config)).path)
    if submission := submitting.submit(sweep, [Variant({}, config)], alone=True, progress=progress).submission:
        wait(submission, progress=progress)
    return merging.of_sweep(sweep, settle=True).entries[0].report
