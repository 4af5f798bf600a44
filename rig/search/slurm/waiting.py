"""Waits for submitted cells."""

from rig.config.schema import Config
from rig.config.sweep import Variant
from rig.errors import UsageError
from rig.launch import plans
from rig.launch.progress import bar
from rig.report.model import Report
from rig.search.slurm import jobs, submitting
from rig.search.slurm.polling import Poller
from rig.search.sweeps import merging
from rig.search.sweeps.manifest import SweepFolder
from rig.store.folder import RunFolder


def wait(submission: jobs.Submission, *, progress: bool) -> None:
    poller, total, done = Poller(submission), len(submission.tasks), 0
    with bar("cell", total, lambda: done, wanted=progress) as update:
        while done < total:
            done = len(poller.ended_cells())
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
