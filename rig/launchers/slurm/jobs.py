"""The record of what was submitted, and what Slurm says of it."""

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from rig.journal.folder import encode, write_atomically
from rig.launchers.slurm import commands
from rig.launchers.sweeps.manifest import SweepFolder
from rig.report import storage

FORMAT = 1
LOG_PATTERN = "%A_%a.log"

# A state that is not known counts as still going.
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED")

_JobId = Annotated[str, Meta(pattern=r"^[0-9]{1,20}$")]
_Name = Annotated[str, Meta(pattern=r"^[^\x00]+$")]


class Array(Struct, kw_only=True):
    job: _JobId
    cells: list[int]  # by task


class Submission(Struct, kw_only=True):
    """The latest: it covers every cell that had no verdict then."""

    format: int = FORMAT
    name: _Name
    cluster: _Name | None = None
    arrays: list[Array] = []
    report_job: _JobId | None = None

    @property
    def tasks(self) -> dict[int, str]:
        """JOB_TASK by cell."""
        return {cell: f"{array.job}_{task}" for array in self.arrays for task, cell in enumerate(array.cells)}

    @property
    def jobs(self) -> list[str]:
        return [*(array.job for array in self.arrays), *filter(None, [self.report_job])]

    def states(self) -> dict[int, commands.State | None]:
        """By cell. None: Slurm has forgotten the task."""
        known = commands.states(self.name, self.cluster)
        return {cell: known.get(task) for cell, task in self.tasks.items()}


def has_ended(state: commands.State | None) -> bool:
    return state is None or state.name in (*_ENDED, "TIMEOUT", "REVOKED")


def log(sweep: SweepFolder, task: str) -> Path:
    return sweep.slurm / f"{task}.log"


def load(sweep: SweepFolder) -> Submission | None:
    path = _record(sweep)
    return storage.load(path, Submission, FORMAT, "a record of Slurm jobs") if os.path.lexists(path) else None


def store(sweep: SweepFolder, submission: Submission) -> None:
    write_atomically(_record(sweep), encode(submission))


def forget(sweep: SweepFolder) -> None:
    _record(sweep).unlink(missing_ok=True)


def _record(sweep: SweepFolder) -> Path:
    return sweep.slurm / "jobs.json"
