"""Hands job arrays to sbatch, within the cluster's limit on submitted jobs, which counts every task of an array."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rig.errors import CannotStart, UsageError
from rig.launch.slurm import commands
from rig.report.wording import count
from rig.search.slurm import jobs, scripts
from rig.search.slurm.polling import Poller
from rig.search.slurm.shapes import Options
from rig.search.sweeps.manifest import SweepFolder


@dataclass(frozen=True)
class Batch:
    script: Path
    options: Options
    cells: list[int]
    first: int = 0
    """The task that runs `cells[0]`, where only a part of the script's array is meant."""


def array_option(first: int, tasks: int, throttle: int | None) -> str:
    return f"{first}-{first + tasks - 1}" + (f"%{throttle}" if throttle else "")


class Sender:
    def __init__(self, sweep: SweepFolder, name: str, batches: Sequence[Batch], throttle: int | None) -> None:
        self.submission = jobs.Submission(name=name)
        self.sent: list[Batch] = []
        """One for each of the submission's arrays."""
        self._sweep, self._unsent, self._throttle = sweep, list(batches), throttle
        self._ended: set[int] = set()

    def send_arrays(self, *, wait: bool) -> None:
        """With `wait`, the cells that do not fit under the limit are submitted as others end."""
        try:
            refusal = self._fill(max(len(batch.cells) for batch in self._unsent))
            if refusal and not self.sent:
                raise refusal
        except BaseException:
            for cluster, ids in self.submission.jobs_by_cluster.items():  # a wrong request withdraws the others
                commands.scancel(ids, cluster)
            raise
        if refusal and wait:
            self._tell("They follow as others end, for as long as this command runs.")
            try:
                self._refill()
            except (KeyboardInterrupt, UsageError) as error:
                raise CannotStart(
                    f"{count(len(self.submission.deferred), 'cell')} could not be submitted. "
                    f"{str(error) or 'It was interrupted.'}\n"
                    f"The other jobs go on. End them with `{self.submission.cancel_command}`."
                ) from None
        if self._unsent:
            self._tell(
                "Once these have ended, submit the same command again with "
                f"out={self._sweep.path}. With slurm.wait=true it submits cells as others end."
            )

    def send_report(self, batch: Batch) -> None:
        self.submission.report_job, cluster = self._sbatch(batch, after=self._unended_jobs())
        self.submission.report_cluster = cluster
        jobs.store(self._sweep, self.submission)

    def _fill(self, size: int) -> commands.TooManyJobs | None:
        """Slurm does not say how many more tasks it would take, so a refused array is halved."""
        while self._unsent:
            try:
                self._send(size)
            except commands.TooManyJobs as refusal:
                size = min(size, len(self._unsent[0].cells)) // 2
                if not size:
                    return refusal
        return None

    def _refill(self) -> None:
        poller = Poller(self.submission)
        while self._unsent:
            before, self._ended = len(self._ended), poller.ended_cells()
            if len(self._ended) > before:
                self._fill(len(self._ended) - before)
            if self._ended >= self.submission.tasks.keys():  # other jobs have taken the room, and may keep it
                return

    def _send(self, size: int) -> None:
        whole = self._unsent[0]
        cells, rest = whole.cells[:size], whole.cells[size:]
        array = array_option(whole.first, len(cells), self._throttle)
        part = replace(whole, options=whole.options | {"array": array}, cells=cells)
        # A throttle holds for one array, so each waits for the one before.
        job, cluster = self._sbatch(part, after=self._unended_jobs()[-1:] if self._throttle else [])
        if not self.sent:
            self.submission.cluster = cluster
        self.sent.append(part)
        self._unsent[:1] = [replace(whole, cells=rest, first=whole.first + size)] if rest else []
        self.submission.arrays.append(jobs.Array(job=job, cells=cells, first=part.first, cluster=cluster))
        self.submission.deferred = [cell for batch in self._unsent for cell in batch.cells]
        jobs.store(self._sweep, self.submission)

    def _unended_jobs(self) -> list[str]:
        """Those that the next job can depend on."""
        here = [array for array in self.submission.arrays if array.cluster == self.submission.cluster]
        return [array.job for array in here if not self._ended.issuperset(array.cells)]

    def _sbatch(self, batch: Batch, after: list[str]) -> tuple[str, str | None]:
        options = dict(batch.options)
        if after:  # afterok would leave the job waiting for ever once a cell has failed
            options["dependency"] = f"afterany:{':'.join(after)}"
        # Given several clusters, sbatch picks one for each job. Ids and dependencies hold only within one.
        if self.submission.cluster:
            options["clusters"] = self.submission.cluster
        # The script has the options too, but SBATCH_* variables would override those.
        try:
            return commands.sbatch([*scripts.arguments(options), str(batch.script)])
        except UsageError as error:
            raise type(error)(f"sbatch refused {batch.script}: {error}") from None

    def _tell(self, advice: str) -> None:
        left = count(len(self.submission.deferred), "cell")
        print(f"rig: Slurm's limit on submitted jobs leaves no room for {left}. {advice}", file=sys.stderr, flush=True)
