"""Runs a config without submitting it to Slurm: as a hunt, or once."""

from rig.config.schema import Config
from rig.launch import outside, workload
from rig.launch.workload import Caller, Instance
from rig.report.model import Report
from rig.search import hunt


def run(config: Config, instance: Instance | None, caller: Caller) -> Report:
    workload.validate(config)
    if config.hunt and outside.find() is None:
        return hunt.run(config, instance, caller)
    return workload.run(config, instance, caller)
