"""Refuses a sweep that has a wrong cell, before any cell starts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rig.checks import registry
from rig.config.schema import Config, Slurm
from rig.config.sweep import Variant, in_cell
from rig.errors import CannotStart, UsageError
from rig.launch import outside, trial
from rig.launch.progress import bar
from rig.launch.workload import require_one_machine
from rig.search.slurm.shapes import Shape


def require_no_outside_launch(what: str) -> None:
    if (place := outside.find()) is not None:
        raise UsageError(f"{what} starts its own ranks. Run it once, without {place.launcher}.")


def vet(variants: Sequence[Variant], *, progress: bool) -> None:
    trials: dict[str, tuple[Variant, Config]] = {}
    for variant in variants:
        try:
            if (config := _to_try(variant.config)) is not None:
                trials.setdefault(repr((config.workload, config.device, config.world_size)), (variant, config))
        except UsageError as error:
            raise in_cell(variant.settings, error) from None
    done = 0
    with bar("checking cells", len(trials), lambda: done, wanted=progress) as update:
        for variant, config in trials.values():
            try:
                with suppress(CannotStart):  # not the input's fault: the cell will say so itself
                    trial.load(config, config.workload, ["rig"])
            except UsageError as error:
                raise in_cell(variant.settings, error) from None
            done += 1
            update()


def _to_try(config: Config) -> Config | None:
    """Check what needs no import, and return the config with which to load the workload on this machine."""
    registry.load(config.check).validate(config.expect, config.silence, config.promote, config.require)
    if config.launcher != "slurm":
        require_one_machine(config)
        return config
    slurm = Slurm(**config.slurm)
    if Shape.of(config, slurm).tasks == 1:
        require_one_machine(config)
    if slurm.setup:  # the workload may import only after these lines
        return None
    return config if config.device == "cpu" else replace(config, device="virtual")  # a login node has no GPU
