"""The life cycle of a run: claim its folder, supervise its ranks, judge the journals, store and show the report."""

from contextlib import closing, suppress

from rig.checks import judge
from rig.errors import CannotStart, Interrupted, UsageError
from rig.launch import attempts, interrupts, notices, pages, rendezvous, verdicts
from rig.launch.backend import Backend
from rig.launch.outside import LaunchInfo
from rig.launch.supervisors.joined import JoinedSupervisor
from rig.launch.supervisors.local import LocalSupervisor
from rig.launch.supervisors.script import ScriptSupervisor
from rig.report.model import Report
from rig.store.folder import encode, write_atomically
from rig.store.run import StoredRun


def execute(backend: Backend) -> Report:
    """Under an outside launch, every process calls this and gets the same report."""
    launch = backend.launch
    obstacle: Exception | str | None
    with interrupts.deferred(), closing(backend):
        try:
            supervisor, obstacle = _join(backend, launch) if launch else _claim(backend)
        except CannotStart as error:  # rank 0 has not answered
            report = verdicts.unstarted(backend.folder, backend.plan, str(error))
            if launch is None or launch.local_rank == 0:
                backend.announce(report)
            return report
        with closing(supervisor):
            try:
                if obstacle is None:
                    supervisor.supervise()
            except (CannotStart, OSError) as error:
                obstacle = error
            run, problem = supervisor.run, supervisor.settle()
            if isinstance(supervisor, JoinedSupervisor) and launch and launch.rank:
                if problem:
                    notices.say(f"rank {launch.rank} could not write to {run.folder.path}: {problem}.")
                return supervisor.await_report()
            if obstacle is None:
                report = judge.judge(run, backend.checks)
                for earlier in judge.earlier_launches(run, backend.checks):
                    with suppress(OSError):  # the verdict does not depend on these files
                        write_atomically(run.folder.earlier_report(earlier.run.attempt), encode(earlier))
            elif isinstance(obstacle, Interrupted):
                report = verdicts.without_verdict(run.folder, run.plan, "run.killed", str(obstacle))
            else:
                report = verdicts.unstarted(run.folder, run.plan, str(obstacle))
            report = verdicts.conclude(run.folder, report, problem)
            pages.refresh(run.folder, report)
            backend.announce(report)
            return report


def _join(backend: Backend, launch: LaunchInfo) -> tuple[LocalSupervisor, str | None]:
    run, nodes, obstacle = rendezvous.join(backend, launch)
    return JoinedSupervisor(run, backend, launch, nodes), obstacle


def _claim(backend: Backend) -> tuple[LocalSupervisor, str | None]:
    """Returns the run's supervisor, and the reason if its ranks cannot start."""
    if isinstance(backend.problem, UsageError):
        raise backend.problem
    run = StoredRun(backend.folder, attempts.begin(backend.folder, backend.plan, backend.on_claim, backend.checks))
    supervisor = LocalSupervisor(run, backend) if run.plan.ranks else ScriptSupervisor(run, backend)
    return supervisor, None if backend.problem is None else str(backend.problem)
