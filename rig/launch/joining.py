"""Makes one run, with one folder and one verdict, of the processes that an outside torchrun or srun started.

It does not matter here what a rank runs.
"""

import contextlib
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rig.checks import judge
from rig.errors import CannotStart, UsageError
from rig.launch import attempts, interrupts, notices, verdicts
from rig.launch.node_supervisor import NodeSupervisor, Watched
from rig.launch.outside import LaunchInfo
from rig.launch.rendezvous import Decision, Member, Rendezvous
from rig.launch.supervisor import Process
from rig.report.model import Report
from rig.store.folder import RunFolder, write_atomically
from rig.store.records import Plan
from rig.store.run import StoredRun

LEAST_PATIENCE_SECONDS = 300.0  # a node's first import from a network file system can be slow


def join(
    place: LaunchInfo,
    out: str | Path | None,
    plan: Plan,
    start: Callable[[RunFolder, Plan, int], Process],
    *,
    announce: Callable[[Report], None],
    fail_fast: Callable[[RunFolder, Plan], bool] | None = None,
    on_claim: Callable[[RunFolder], None] | None = None,
    problem: UsageError | CannotStart | None = None,
    terms: str = "",
    out_differs: bool = False,
    gives_up: Callable[[], bool] | None = None,
    watched: Watched | None = None,
    storage_problem: Callable[[], str] = str,
) -> Report:
    """Called by every process of the launch, and returns the same report in each.

    Rank 0's `plan` counts, with `run_id`, `ranks`, `attempt` and `nodes` filled in. `start` gets it with the folder
    and this process's rank. `announce`, `fail_fast` and `on_claim` are called on rank 0 alone. `problem` is why this
    process cannot take part, and `terms` must be the same in all. `out_differs` lets rank 0's `out` count.
    `gives_up` says when to end the rank, if not at the first interrupt. `storage_problem` is asked once the rank
    has ended.
    """
    with interrupts.deferred() as arrived:

        def interrupted() -> bool:
            return bool(arrived) or place.is_orphaned()

        folder = RunFolder.at(out, plan.name)
        patience = max(plan.timeout or 0, LEAST_PATIENCE_SECONDS)
        rendezvous = Rendezvous(place, None if out is None or out_differs else folder.path, patience, interrupted)
        rendezvous.me.terms = terms
        if isinstance(problem, UsageError):
            rendezvous.me.refusal = str(problem)
        elif problem is not None:
            rendezvous.me.obstacle = str(problem)
        plan = replace(plan, run_id=secrets.token_hex(8), ranks=place.ranks)
        if place.rank == 0:
            decision = _chair(rendezvous, folder, plan, on_claim)
        else:
            try:
                decision = rendezvous.attend()
            except CannotStart as error:
                report = verdicts.unstarted(folder, plan, str(error))
                if place.local_rank == 0:
                    announce(report)
                return report
        if decision.plan is None:
            raise UsageError(decision.refusal)
        folder, plan = RunFolder(Path(decision.folder)), decision.plan
        stops = (lambda: gives_up() or place.is_orphaned()) if gives_up else interrupted
        node_supervisor = NodeSupervisor(folder, plan, place.rank, stops, watched)
        with node_supervisor.pulsing():
            if decision.obstacle is None:
                node_supervisor.supervise(
                    partial(start, folder, plan, place.rank), fail_fast and partial(fail_fast, folder, plan)
                )
            if place.rank == 0:
                if decision.obstacle is None:
                    report = judge.judge(StoredRun(folder, plan))
                else:
                    report = verdicts.unstarted(folder, plan, decision.obstacle)
                announce(report := verdicts.conclude(folder, report, storage_problem()))
                with contextlib.suppress(OSError):
                    write_atomically(folder.judged(plan.attempt), report.verdict.encode())
                return report
        if reason := storage_problem():
            notices.say(f"rank {place.rank} could not write to {folder.path}: {reason}.")
        if not node_supervisor.await_verdict():
            message = f"Rank 0's supervisor was killed, or cannot reach {folder.path}."
            return verdicts.without_verdict(folder, plan, "run.killed", message)
        with contextlib.suppress(UsageError):
            if (report := verdicts.stored(folder)).final:
                return report
        return verdicts.without_verdict(folder, plan, "run.evidence-missing", "Rank 0 has stored no verdict.")


def _chair(
    rendezvous: Rendezvous, folder: RunFolder, plan: Plan, on_claim: Callable[[RunFolder], None] | None
) -> Decision:
    try:
        members = rendezvous.gather()
        obstacle = next((f"Rank {rank}: {each.obstacle}" for rank, each in enumerate(members) if each.obstacle), None)
    except CannotStart as error:
        members, obstacle = [rendezvous.me], str(error)
    try:
        if refusal := next((member.refusal for member in members if member.refusal), None):
            raise UsageError(refusal)
        if obstacle is None:
            _require_same_terms(members)
        agents = sorted({member.agent for member in members if member.agent})
        plan = replace(plan, nodes=len({member.host for member in members}), agents=agents)
        plan = attempts.begin(folder, plan, on_claim)
        decision = Decision(folder=str(folder.path), plan=plan, obstacle=obstacle)
    except UsageError as error:
        decision = Decision(refusal=str(error))
    rendezvous.decide(members, decision)
    return decision


def _require_same_terms(members: list[Member]) -> None:
    for rank, member in enumerate(members):
        if member.terms != members[0].terms:
            here, there = (each.terms.splitlines() for each in (member, members[0]))
            odd = next((f"{a} against {b}" for a, b in zip(here, there, strict=False) if a != b), "in their number")
            raise UsageError(
                f"the settings of rank {rank} on {member.host} differ from rank 0's: {odd}. Give every node the same."
            )
