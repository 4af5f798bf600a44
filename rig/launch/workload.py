"""One run from its config to its report."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rig.checks import judge, registry
from rig.config.compose import to_yaml
from rig.config.schema import Config
from rig.config.settings import MAX_LOCAL_RANKS
from rig.errors import CannotStart, UsageError
from rig.launch import attempts, environment, interrupts, joined, local, outside, plans, torchrun, trial, verdicts
from rig.launch.plans import Instance
from rig.rank.assignment import Assignment
from rig.report.model import Report
from rig.store.folder import RunFolder
from rig.store.run import StoredRun

__all__ = ["Caller", "Instance", "require_one_machine", "run", "save_config", "validate"]


@dataclass(frozen=True)
class Caller:
    """How a run behaves towards the program that asked for it."""

    progress: bool = False
    embedded: bool = False
    """For `rig.run`: the ranks see the program's command line, and an interrupt is raised once the report is stored."""
    announce: Callable[[Report], None] = lambda report: None
    """Shows the report. Under an outside launch, only one process calls it."""


def validate(config: Config) -> None:
    if environment.RANK_MARK in os.environ:
        raise UsageError(
            "rig.run was called inside a rank, as the workload's module was imported there. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    registry.load(config.check).validate(config.expect, config.silence, config.promote, config.require)


def run(config: Config, instance: Instance | None, caller: Caller) -> Report:
    argv = sys.argv if caller.embedded else ["rig"]  # a module that parses the command line must not see the rig's
    if (place := outside.find()) is not None:
        return joined.run(place, config, instance, argv, caller.announce)
    require_one_machine(config)
    if config.launcher == "torchrun":
        report = torchrun.run(config, instance, argv, progress=caller.progress, embedded=caller.embedded)
    else:
        report = _run_here(config, instance, argv, caller.progress, caller.embedded)
    caller.announce(report)
    return report


def require_one_machine(config: Config) -> None:
    if config.world_size > MAX_LOCAL_RANKS:
        raise UsageError(f"world_size: one machine runs 1 to {MAX_LOCAL_RANKS}, not {config.world_size}.")


def save_config(config: Config, folder: RunFolder) -> None:
    folder.config.write_text(to_yaml(config), encoding="utf-8")


def _run_here(config: Config, instance: Instance | None, argv: Sequence[str], progress: bool, embedded: bool) -> Report:
    folder = RunFolder.at(config.out, plans.name_of(config, instance))
    attempts.require_free(folder, plans.plan(config, instance))
    workload = instance.pickled if instance else config.workload
    try:
        clearance, obstacle = trial.load(config, workload, argv), None
    except (CannotStart, OSError) as error:  # the trial needs a temporary folder
        clearance, obstacle = None, str(error)
    with interrupts.deferred() as arrived:
        plan = attempts.begin(folder, plans.plan(config, instance, clearance), partial(save_config, config))
        try:
            if obstacle is not None:
                raise CannotStart(obstacle)
            first = Assignment(config, workload, plan.device, folder, plan.run_id, plan.attempt, rank=0)
            local.run(first, argv, lambda: bool(arrived), progress)
            report = judge.judge(StoredRun(folder, plan))
        except (CannotStart, OSError) as error:
            report = verdicts.unstarted(folder, plan, str(error))
        verdicts.store(folder, report)
    if arrived and embedded:
        signal.raise_signal(arrived[0])
    return report
