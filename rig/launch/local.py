"""Runs all ranks on this machine, forked from the warm server."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rig.launch import environment, progress
from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.launch.supervisor import Rank, Supervisor
from rig.rank.assignment import Assignment
from rig.store.reader import latest_step
from rig.store.records import Cause


def run(first: Assignment, argv: Sequence[str], interrupted: Callable[[], bool], show_progress: bool) -> None:
    """Start rank 0 with this assignment and the others with its like, and return when all have ended."""
    config, run_id, server = first.config, first.run_id, client.server()
    supervisor = Supervisor(run_id, config.timeout, interrupted)
    cause: Cause = "interrupt"
    try:
        for rank in range(config.ranks):
            folder = first.folder.rank(first.attempt, rank)
            folder.path.mkdir(parents=True)
            variables = environment.of_local_rank(run_id, rank, config.ranks) | environment.gpus(first.device)
            assignment = replace(first, rank=rank)
            job = Job.of("rig.rank.main:train", assignment, log=folder.log, argv=argv, environment=variables)
            supervisor.add(Rank(server.start(job), folder))
        journal = first.folder.rank(first.attempt, 0).journal
        with progress.bar("step", config.steps, lambda: latest_step(journal), wanted=show_progress) as update:
            cause = supervisor.watch(update)
    finally:
        supervisor.stop(cause)
        first.folder.rendezvous(first.attempt).unlink(missing_ok=True)
