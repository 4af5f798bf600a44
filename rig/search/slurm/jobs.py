"""The stored record of a sweep's Slurm jobs, and their states."""

import os
import shlex
from typing import Annotated

from msgspec import Meta, Struct

from rig.launch.slurm import commands
from rig.search.manifest import SweepFolder
from rig.store import loading

FORMAT = 1

# A job in any other state, even an unknown one, counts as still running.
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED")

_JobId = Annotated[str, Meta(pattern=r"^[0-9]{1,20}$")]
_Name = Annotated[str, Meta(pattern=r"^[^\x00]+$")]


class Array(Struct, kw_only=True):
    job: _JobId
    cells: list[int]  # by task
    first: int = 0  # the task that runs cells[0]
    cluster: _Name | None = None  # None: the submission's cluster

    @property
    def tasks(self) -> dict[int, str]:
        return {cell: f"{self.job}_{task}" for task, cell in enumerate(self.cells, start=self.first)}


class Submission(Struct, kw_only=True):
    """A sweep's latest submission. It covers every cell that had no verdict at that time."""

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
    def jobs_by_cluster(self) -> dict[str | None, list[str]]:
        grouped: dict[str | None, list[str]] = {}
        for job, cluster in [*((a.job, a.cluster) for a in self.arrays), (self.report_job, self.report_cluster)]:
            if job:
                grouped.setdefault(cluster or self.cluster, []).append(job)
        return grouped

    @property
    def cancel_command(self) -> str:
        """Names the cluster, since job ids are unique only within one."""
        by_cluster = self.jobs_by_cluster.items()
        return "; ".join(shlex.join(["scancel", *commands.on(cluster), *ids]) for cluster, ids in by_cluster)

    def states(self) -> dict[int, commands.State | None]:
        """By cell. None: Slurm no longer lists the task."""
        clusters = [array.cluster or self.cluster for array in self.arrays]
        known = {cluster: commands.states(self.name, cluster) for cluster in set(clusters)}
        return {
            cell: known[cluster].get(task)
            for array, cluster in zip(self.arrays, clusters, strict=True)
            for cell, task in array.tasks.items()
        }


def has_ended(state: commands.State | None) -> bool:
    return state is None or state.name in (*_ENDED, "TIMEOUT", "REVOKED")


def load(sweep: SweepFolder) -> Submission | None:
    exists = os.path.lexists(sweep.jobs)
    return loading.load(sweep.jobs, Submission, FORMAT, "a record of Slurm jobs") if exists else None
