"""From a config to the plan that is stored with its run."""

import secrets
import shlex
from dataclasses import dataclass

from rig.config.schema import Config
from rig.rank.workload_spec import TrialResult
from rig.store.records import Plan


@dataclass(frozen=True)
class Instance:
    """A Workload that the caller built."""

    name: str
    pickled: bytes


def name_of(config: Config, instance: Instance | None = None) -> str:
    return instance.name if instance else config.scenario or config.workload["_target_"]


def plan(config: Config, instance: Instance | None = None, trial: TrialResult | None = None) -> Plan:
    return Plan(
        run_id=secrets.token_hex(8),
        name=name_of(config, instance),
        ranks=config.ranks,
        strategy=config.strategy,
        world_size=config.world_size,
        device=trial.device if trial else config.device,
        dtype=config.dtype,
        autocast=config.autocast,
        timeout=config.timeout,
        light=config.light,
        command=f"python -m rig {shlex.join(config.overrides)}" if instance is None and config.overrides else None,
        rank_local=trial.rank_local if trial else [],
        expect=config.expect,
        strict=config.strict,
        silence=config.silence,
        promote=config.promote,
        require=config.require,
        parity=config.parity,
        tolerance=config.tolerance,
        resume=config.resume,
    )
