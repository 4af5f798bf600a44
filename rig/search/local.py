"""Runs a config without submitting it to Slurm: as a hunt, or once."""

from rig.config.schema import Config
from rig.launch import outside, torchrun, workload
from rig.launch.plans import Instance
from rig.launch.workload import Caller
from rig.report.model import Report
from rig.search import hunt


def run(config: Config, instance: Instance | None, caller: Caller) -> Report:
    workload.validate(config)
    if (launch := outside.find()) is not None:
        return workload.run(config, instance, caller, launch)
    workload.require_one_machine(config)
    once = torchrun.run if config.launcher == "torchrun" else workload.run
    return hunt.run(config, instance, caller, once) if config.hunt else once(config, instance, caller)
