"""One run from its config to its report."""

import os
import secrets
import shlex
import signal
import sys
from dataclasses import dataclass
from typing import Any

from rig.checks import judge, policy
from rig.config.compose import to_yaml
from rig.config.schema import Config
from rig.errors import UsageError
from rig.journal.folder import RunFolder, encode, write_atomically
from rig.journal.records import Plan
from rig.launchers import environment, forking, interrupts, local, trial
from rig.report.model import Report
from rig.training.assignment import Assignment, Clearance


@dataclass(frozen=True)
class Instance:
    """A Workload that the caller built."""

    name: str
    pickled: bytes


def launch(config: Config, instance: Instance | None = None, *, progress: bool, embedded: bool = False) -> Report:
    """`embedded` is for a run inside another program: its ranks see that program's command line, and an interrupt
    is passed on to it once the report is written."""
    name = instance.name if instance else config.scenario or config.workload["_target_"]
    folder = RunFolder.at(config.out, name)
    _refuse_bad_input(config, folder)
    workload: dict[str, Any] | bytes = instance.pickled if instance else config.workload
    argv = sys.argv if embedded else ["rig"]  # a module that parses the command line must not see the rig's
    try:
        clearance, obstacle = trial.clear(config, workload, argv), None
    except (trial.CannotStart, forking.ServerLost) as error:
        clearance, obstacle = Clearance(config.device, []), str(error)
    plan = _plan(config, name, clearance, repeatable=instance is None)
    with interrupts.held_back() as arrived:
        folder.claim(plan)
        try:
            _store(folder, judge.without_evidence(folder, plan, "run.evidence-missing", "The run has not ended."))
            folder.config.write_text(to_yaml(config), encoding="utf-8")
            if obstacle is not None:
                raise trial.CannotStart(obstacle)
            first = Assignment(config, workload, clearance.device, folder, plan.run_id, attempt=0, rank=0)
            local.run(first, argv, lambda: bool(arrived), progress)
            report = judge.judge(folder, plan)
        except (trial.CannotStart, forking.ServerLost, OSError) as error:
            report = judge.without_evidence(folder, plan, "run.rig-failed", f"The run could not start. {error}")
        _store(folder, report)
    if arrived and embedded:
        signal.raise_signal(arrived[0])
    return report


def _refuse_bad_input(config: Config, folder: RunFolder) -> None:
    if environment.RANK_MARK in os.environ:
        raise UsageError(
            "rig.run was called inside a rank, as the workload's module was imported there. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    if config.world_size > local.MAX_WORLD_SIZE:
        raise UsageError(f"world_size: one machine runs 1 to {local.MAX_WORLD_SIZE}, not {config.world_size}.")
    policy.validate(config.expect, config.silence, config.promote)
    folder.require_free()


def _plan(config: Config, name: str, clearance: Clearance, repeatable: bool) -> Plan:
    return Plan(
        run_id=secrets.token_hex(8),
        name=name,
        ranks=config.ranks,
        strategy=config.strategy,
        world_size=config.world_size,
        device=clearance.device,
        dtype=config.dtype,
        autocast=config.autocast,
        timeout=config.timeout,
        command=f"python -m rig {shlex.join(config.overrides)}" if repeatable and config.overrides else None,
        rank_local=clearance.rank_local,
        expect=config.expect,
        strict=config.strict,
        silence=config.silence,
        promote=config.promote,
        parity=config.parity,
        tolerance=config.tolerance,
    )


def _store(folder: RunFolder, report: Report) -> None:
    write_atomically(folder.report, encode(report))
