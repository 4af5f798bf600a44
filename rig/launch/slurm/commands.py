"""Runs sbatch, squeue, scancel and scontrol. No shell is involved, so every value reaches them as it is."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rig.errors import CannotStart, UsageError

DEFAULT_ARRAY_SIZE = 1001
_TIMEOUT_SECONDS = 120
_UNREACHABLE = ("Unable to contact slurm controller", "Socket timed out", "Zero Bytes were transmitted")
# Reasons for which a job stays pending until somebody acts.
_STUCK = re.compile(
    r"NeverSatisfied|held|PerJob|PerNode|BadConstraints|Invalid|NotAllowed|Partition(Time|Node|Config|Down|Inactive)"
    r"|QOSMin|JobHold|MaxMemPerLimit|Reservation.*Deleted",
    re.IGNORECASE,
)
# squeue shows these in place of PENDING.
_HELD = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


class TooManyJobs(UsageError):
    """sbatch's refusal may be due to a limit on submitted jobs, such as MaxSubmitJobs."""


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise UsageError(
            "launcher=slurm: sbatch is not on PATH. Submit from a cluster's login node, "
            "look at the scripts with slurm.dry_run=true, or run here with launcher=local."
        )


def sbatch(arguments: Sequence[str]) -> tuple[str, str | None]:
    """The job's id, and its cluster if it went to another."""
    done = _run("sbatch", "--parsable", *arguments)
    output = " ".join((done.stderr.strip() or done.stdout).split())
    if any(words in output for words in _UNREACHABLE):
        raise CannotStart(f"Slurm does not answer: {output}")
    # A site's wrapper may print a banner first.
    found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
    # The second text is that of every accounting limit. Slurm mostly names the limit on the line before.
    if done.returncode and ("SubmitJob" in output or ("job submit limit" in output and not _STUCK.search(output))):
        raise TooManyJobs(output)
    if done.returncode or not found:
        raise UsageError(output or f"it exited with status {done.returncode}, and gave no job id.")
    return found[-1][0], found[-1][1] or None


def scancel(jobs: Sequence[str], cluster: str | None) -> None:
    _run("scancel", *on(cluster), *jobs)


class State(NamedTuple):
    name: str
    blocked_by: str | None = None
    """Slurm's reason, if the job will not start by itself."""


def states(name: str, cluster: str | None) -> dict[str, State]:
    """By JOB_TASK. Selects by name, since squeue fails on the id of a job that it no longer lists."""
    everything = ("--noheader", "--array", "--all", "-t", "all")
    done = _run("squeue", *on(cluster), *everything, "-n", name, "-o", "%F_%K %T %r")
    if done.returncode:
        raise CannotStart(f"squeue failed: {' '.join(done.stderr.split())}")
    return {
        task: State(state, reason.strip() if state in _HELD or (state == "PENDING" and _STUCK.search(reason)) else None)
        for task, state, reason in re.findall(r"^\s*(\d+_\S+) (\w+)(.*)", done.stdout, re.MULTILINE)
    }


def largest_array(clusters: str) -> int:
    """`clusters` is sbatch's option, or empty. scontrol takes only one at a time."""
    try:
        settings = "\n".join(_run("scontrol", *on(each), "show", "config").stdout for each in clusters.split(","))
    except CannotStart:
        return DEFAULT_ARRAY_SIZE
    limits = [int(limit) for limit in re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)]
    if 0 in limits:
        raise UsageError("launcher=slurm submits job arrays, and this cluster has them off. Use `srun python -m rig`.")
    return min(limits, default=DEFAULT_ARRAY_SIZE)


@cache
def show(kind: str, name: str) -> str:
    """`scontrol show` on the cluster that runs this process. Empty if it fails, as in a container."""
    try:
        return _run("scontrol", "--details", "show", kind, name, settings=("SLURM_CONF", "SLURM_JWT")).stdout
    except CannotStart:
        return ""


def on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _run(*command: str, settings: tuple[str, ...] = _SETTINGS) -> subprocess.CompletedProcess[str]:
    # Inside a job, its own SLURM_* would pass into the new one, and SQUEUE_* would hide jobs.
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(settings) or not name.startswith(("SLURM_", "SQUEUE_", "SCANCEL_"))
    }
    try:
        return subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CannotStart(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} s.") from None
    except OSError as error:
        raise CannotStart(f"{command[0]} cannot be run: {error.strerror}.") from None
