"""Claims a folder for a run, or for the next attempt of the run that it holds."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from rig.checks.registry import BUILT_IN, Checks
from rig.errors import UsageError
from rig.launch import verdicts
from rig.store.folder import RunFolder, encode, missing_folders, write_atomically
from rig.store.records import Plan
from rig.store.run import load_plan


def begin(
    folder: RunFolder, plan: Plan, on_claim: Callable[[RunFolder], object] | None = None, checks: Checks = BUILT_IN
) -> Plan:
    """Store the plan and a first, incomplete report. The plan that comes back has the attempt's number.

    `on_claim` stores more. If any of this cannot be written, the run is refused and a fresh folder stays free.
    """
    plan, missing = _in_this_job(plan), missing_folders(folder.path)
    if (earlier := _restarted(folder, plan)) is None:
        folder.claim(plan)
    try:
        if earlier is not None:
            folder.attempt(earlier.attempt).mkdir(exist_ok=True)
            write_atomically(folder.earlier_report(earlier.attempt), encode(verdicts.current(folder, checks)))
            agents = sorted({*plan.agents, *earlier.agents})
            plan = replace(plan, run_id=earlier.run_id, attempt=earlier.attempt + 1, agents=agents)
            write_atomically(folder.plan, encode(plan))
        write_atomically(folder.report, encode(verdicts.pending(folder, plan, "The run has not ended.")))
        if on_claim is not None:
            on_claim(folder)
    except OSError as error:
        if earlier is None:
            folder.release(missing)
        raise folder.unwritable(error) from None
    return plan


def require_free(folder: RunFolder, plan: Plan) -> None:
    if _restarted(folder, _in_this_job(plan)) is None:
        folder.require_free()


def _in_this_job(plan: Plan) -> Plan:
    requeues = os.environ.get("SLURM_RESTART_COUNT", "")
    return replace(plan, job=os.environ.get("SLURM_JOB_ID"), requeues=int(requeues) if requeues.isdecimal() else 0)


def _restarted(folder: RunFolder, plan: Plan) -> Plan | None:
    """The folder's plan, if the same torchrun or the same Slurm job is now starting its run again."""
    try:
        earlier = load_plan(folder)
    except UsageError:
        return None
    requeued = plan.job is not None and plan.job == earlier.job and plan.requeues > earlier.requeues
    restarted = bool(set(plan.agents) & set(earlier.agents))
    return earlier if (requeued or restarted) and (plan.name, plan.command) == (earlier.name, earlier.command) else None
