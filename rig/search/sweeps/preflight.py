"""Validates a sweep before any cell starts, and before its folder is made."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rig.checks import registry
from rig.config.schema import Config
from rig.config.sweep import Variant, in_cell
from rig.errors import CannotStart, UsageError
from rig.launch import outside, plans, trial
from rig.launch.progress import bar
from rig.launch.slurm import commands
from rig.launch.workload import require_one_machine
from rig.search.manifest import Manifest, SweepFolder, describe
from rig.search.slurm import resources
from rig.store.folder import RunFolder

_READ_BY_TRIAL = ("workload", "strategy", "device", "world_size", "resume_world_size")


def prepare(variants: Sequence[Variant], *, alone: bool, progress: bool) -> tuple[SweepFolder, Manifest]:
    config = variants[0].config
    sweep = SweepFolder(RunFolder.at(config.out, plans.name_of(config) if alone else "sweep").path)
    on_slurm = config.launcher == "slurm"
    if (place := outside.find()) is not None:
        what = "launcher=slurm" if on_slurm else "--multirun"
        raise UsageError(f"{what} starts its own ranks. Run it once, without {place.launcher}.")
    if on_slurm and "\\" in str(sweep.path):
        raise UsageError(f"out: Slurm cannot write logs to a path with a backslash, as {sweep.path} has.")
    if on_slurm and not config.slurm["dry_run"]:
        commands.require_sbatch()
    sweep.require_compatible(wanted := describe(variants, alone=alone))
    _validate_cells(variants, progress)
    return sweep, wanted


def _validate_cells(variants: Sequence[Variant], progress: bool) -> None:
    trials: dict[str, tuple[Variant, Config]] = {}
    for variant in variants:
        with in_cell(variant.settings):
            if (config := _config_for_trial(variant.config)) is not None:
                key = repr([getattr(config, name) for name in _READ_BY_TRIAL])
                trials.setdefault(key, (variant, config))
    done = 0
    with bar("checking cells", len(trials), lambda: done, wanted=progress) as update:
        for variant, config in trials.values():
            with in_cell(variant.settings), suppress(CannotStart):  # that is no wrong input, and the cell reports it
                trial.load(config, config.workload, ["rig"])
            done += 1
            update()


def _config_for_trial(config: Config) -> Config | None:
    """Validate the settings, and return a config with which the workload can be loaded on this machine."""
    registry.load(config.check).validate(config.expect, config.silence, config.promote, config.require)
    if config.launcher != "slurm":
        require_one_machine(config)
        return config
    if resources.for_run(config)["ntasks"] == "1":
        require_one_machine(config)
    if config.slurm["setup"]:  # the workload may be importable only after these lines
        return None
    return config if config.device == "cpu" else replace(config, device="virtual")  # a login node has no GPU
