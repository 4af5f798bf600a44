"""Submits job arrays within the cluster's limit on submitted jobs, which counts every task of an array."""

from dataclasses import dataclass, replace
from pathlib import Path

from rig.config.schema import Slurm
from rig.errors import CannotStart, UsageError, prefixed
from rig.launch import notices
from rig.launch.slurm import commands
from rig.report.wording import count
from rig.search.manifest import SweepFolder
from rig.search.slurm import jobs
from rig.search.slurm.polling import Poller
from rig.search.slurm.resources import Options
from rig.store.folder import encode, write_atomically


@dataclass(frozen=True)
class Batch:
    script: Path
    options: Options
    cells: list[int]
    first: int = 0
    """The task that runs `cells[0]`. Above 0 if the script's array is submitted in parts."""


def array_option(first: int, tasks: int, throttle: int | None) -> str:
    return f"{first}-{first + tasks - 1}" + (f"%{throttle}" if throttle else "")


class Submitter:
    def __init__(self, sweep: SweepFolder, name: str, slurm: Slurm) -> None:
        self.sweep, self.submission, self._slurm = sweep, jobs.Submission(name=name), slurm
        self.unsent: list[Batch] = []
        self.sent: list[Batch] = []
        """One for each of the submission's arrays."""
        self.report_refusal: str | None = None
        self._ended: set[int] = set()

    def submit_arrays(self) -> None:
        """With `slurm.wait`, the cells that do not fit under the limit are submitted as others end."""
        try:
            refusal = self._fill(max(len(batch.cells) for batch in self.unsent))
            if refusal and not self.sent:
                raise refusal
        except BaseException:
            for cluster, ids in self.submission.jobs_by_cluster.items():  # if one array is invalid, none may run
                commands.scancel(ids, cluster)
            raise
        if refusal and self._slurm.wait:
            self._report_limit("They are submitted as others end, for as long as this command runs.")
            try:
                self._refill()
            except (KeyboardInterrupt, UsageError) as error:
                raise CannotStart(
                    f"{count(len(self.submission.deferred), 'cell')} could not be submitted. "
                    f"{str(error) or 'It was interrupted.'}\n"
                    f"The other jobs continue. Cancel them with `{self.submission.cancel_command}`."
                ) from None
        if self.unsent:
            self._report_limit(
                "Once the submitted cells have ended, run the same command again with "
                f"out={self.sweep.path}. With slurm.wait=true it submits cells as others end."
            )

    def submit_report(self, batch: Batch) -> None:
        try:
            self.submission.report_job, self.submission.report_cluster = self._sbatch(batch, self._unended_jobs())
            write_atomically(self.sweep.jobs, encode(self.submission))
        except (UsageError, CannotStart) as error:  # some partitions refuse a job without GPUs
            self.report_refusal = str(error)

    def _fill(self, size: int) -> commands.TooManyJobs | None:
        """Slurm does not say how many more tasks it would take, so a refused array is halved."""
        while self.unsent:
            try:
                self._send(size)
            except commands.TooManyJobs as refusal:
                size = min(size, len(self.unsent[0].cells)) // 2
                if not size:
                    return refusal
        return None

    def _refill(self) -> None:
        poller = Poller(self.submission)
        while self.unsent:
            before, self._ended = len(self._ended), poller.ended_cells()
            if len(self._ended) > before:
                self._fill(len(self._ended) - before)
            if self._ended >= self.submission.tasks.keys():  # the user's other jobs now fill the limit
                return

    def _send(self, size: int) -> None:
        whole = self.unsent[0]
        cells, rest = whole.cells[:size], whole.cells[size:]
        array = array_option(whole.first, len(cells), self._slurm.throttle)
        part = replace(whole, options=whole.options | {"array": array}, cells=cells)
        # A throttle applies to one array, so each waits for the one before.
        job, cluster = self._sbatch(part, after=self._unended_jobs()[-1:] if self._slurm.throttle else [])
        if not self.sent:
            self.submission.cluster = cluster
        self.sent.append(part)
        self.unsent[:1] = [replace(whole, cells=rest, first=whole.first + size)] if rest else []
        self.submission.arrays.append(jobs.Array(job=job, cells=cells, first=part.first, cluster=cluster))
        self.submission.deferred = [cell for batch in self.unsent for cell in batch.cells]
        write_atomically(self.sweep.jobs, encode(self.submission))

    def _unended_jobs(self) -> list[str]:
        """The jobs that the next one can depend on."""
        here = [array for array in self.submission.arrays if array.cluster == self.submission.cluster]
        return [array.job for array in here if not self._ended.issuperset(array.cells)]

    def _sbatch(self, batch: Batch, after: list[str]) -> tuple[str, str | None]:
        options = dict(batch.options)
        if after:  # afterok would leave the job waiting for ever once a cell has failed
            options["dependency"] = f"afterany:{':'.join(after)}"
        # Given several clusters, sbatch picks one for each job. Ids and dependencies are valid only within one.
        if self.submission.cluster:
            options["clusters"] = self.submission.cluster
        # The script has the options too, but SBATCH_* variables would override those.
        arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        with prefixed(f"sbatch refused {batch.script}: "):
            return commands.sbatch([*arguments, str(batch.script)])

    def _report_limit(self, advice: str) -> None:
        left = count(len(self.submission.deferred), "cell")
        notices.say(f"Slurm's limit on submitted jobs leaves no room for {left}. {advice}")
