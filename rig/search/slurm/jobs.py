"""The record of what was submitted, and what Slurm says of it."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from rig.launch.slurm import commands
from rig.search.sweeps.manifest import SweepFolder
from rig.store import loading
from rig.store.folder import encode, write_atomically

FORMAT = 1
LOG_PATTERN = "%A_%a.log"

# A state that is not known counts as still going.
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED")

_JobId = Annotated[str, Meta(pattern=r"^[0-9]{1,20}$")]
_Name = Annotated[str, Meta(pattern=r"^[^\x00]+$")]


class Array(Struct, kw_only=True):
    job: _JobId
    cells: list[int]  # by task
    first: int = 0  # the task that runs cells[0]
    cluster: _Name | None = None  # None: the submission's

    @property
    def tasks(self) -> dict[int, str]:
        return {cell: f"{self.job}_{task}" for task, cell in enumerate(self.cells, start=self.first)}


class Submission(Struct, kw_only=True):
    """The latest: it covers every cell that had no verdict then."""

    format: int = FORMAT
    name: _Name
    cluster: _Name | None = None
    arrays: list[Array] = []
    report_job: _JobId | None = None
    report_cluster: _Name | None = None
    deferred: list[int] = []  # the cells that did not fit under the limit on submitted jobs

    @property
    def tasks(self) -> dict[int, str]:
        """JOB_TASK by cell."""
        return {cell: task for array in self.arrays for cell, task in array.tasks.items()}

    @property
    def jobs(self) -> list[str]:
        return [*(array.job for array in self.arrays), *filter(None, [self.report_job])]

    @property
    def jobs_by_cluster(self) -> dict[str | None, list[str]]:
        grouped: dict[str | None, list[str]] = {}
        for job, cluster in [*((a.job, a.cluster) for a in self.arrays), (self.report_job, self.report_cluster)]:
            if job:
                grouped.setdefault(cluster or self.cluster, []).append(job)
        return grouped

    @property
    def cancel_command(self) -> str:
        """It names the cluster, since the same id is another job elsewhere."""
        by_cluster = self.jobs_by_cluster.items()
        return "; ".join(shlex.join(["scancel", *commands.on(cluster), *ids]) for cluster, ids in by_cluster)

    def states(self) -> dict[int, commands.State | None]:
        """By cell. None: Slurm has forgotten the task."""
        clusters = [array.cluster or self.cluster for array in self.arrays]
        known = {cluster: commands.states(self.name, cluster) for cluster in set(clusters)}
        return {
            cell: known[cluster].get(task)
            for array, cluster in zip(self.arrays, clusters, strict=True)
            for cell, task in array.tasks.items()
        }


def has_ended(state: commands.State | None) -> bool:
    return state is None or state.name in (*_ENDED, "TIMEOUT", "REVOKED")


def log(sweep: SweepFolder, task: str) -> Path:
    return sweep.slurm / f"{task}.log"


def load(sweep: SweepFolder) -> Submission | None:
    path = _record(sweep)
    return loading.load(path, Submission, FORMAT, "a record of Slurm jobs") if os.path.lexists(path) else None


def store(sweep: SweepFolder, submission: Submission) -> None:
    write_atomically(_record(sweep), encode(submission))


def forget(sweep: SweepFolder) -> None:
    _record(sweep).unlink(missing_ok=True)


def _record(sweep: SweepFolder) -> Path:
    return sweep.slurm / "jobs.json"
