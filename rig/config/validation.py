"""Turns the values that users typed into a `Config`, or says which one is wrong."""

import os
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from rig.config.hunt_case import Case
from rig.config.schema import SHARDED, SLURM_KEYS, Config, Slurm, Text
from rig.config.settings import convert, convert_value, wrong
from rig.config.spelling import unknown
from rig.errors import UsageError

_DOTTED_NAME = re.compile(r"[\w-]+(\.[\w-]+)+")  # importlib takes a file named my-model.py.
_RESERVED_OPTIONS = ("array", "chdir", "error", "ntasks", "open-mode", "output", "parsable", "test-only", "wrap")


def validate(values: Mapping[str, Any], explicit: Collection[str]) -> Config:
    """Check each value, then the combinations. `explicit` names the keys that the caller set, not a file."""
    checked = convert(Config, values, from_text=True)
    checked |= {"workload": _workload(checked["workload"]), "slurm": _slurm(checked["slurm"])}
    for key in ("expect", "silence", "promote"):
        if not all(part for entry in checked[key] for part in entry.split(":", 1)):
            raise wrong(key, "a list with no empty CODE or CODE:TENSOR part, or [] for none", values[key])
    if checked["strategy"] == "single":
        if "world_size" in explicit and checked["world_size"] != 1:
            raise UsageError(
                f"world_size={checked['world_size']} conflicts with strategy=single, which runs one model. "
                "Drop world_size, or set strategy=dp or strategy=ddp."
            )
        checked["world_size"] = 1
    config = Config(**checked, explicit=frozenset(explicit))
    if config.strategy == "dp" and config.device == "cpu":
        raise UsageError(
            "strategy=dp on device=cpu would test nothing: on a CPU, DataParallel only calls the module. "
            "Set device=virtual, device=cuda or device=auto."
        )
    if config.strategy == "torchrec":
        _check_torchrec(config)
    if config.backend == "nccl" and config.device == "cpu":
        raise UsageError("backend=nccl cannot run on device=cpu. Set backend=gloo, or device=cuda or device=virtual.")
    if config.autocast and config.dtype == "fp32":
        raise UsageError("autocast=true does nothing with dtype=fp32. Set dtype=bf16 or dtype=fp16, or autocast=false.")
    if config.resume is not None and config.resume >= config.steps:
        raise UsageError(f"resume={config.resume} names a step that steps={config.steps} does not reach.")
    if config.resume_world_size is not None:
        _check_resharding(config, config.resume_world_size)
    if "parity" in config.require and not config.parity:
        raise UsageError("require names parity, which parity=false switches off. Drop either.")
    if config.slurm["dry_run"] and config.launcher != "slurm":
        raise UsageError(f"slurm.dry_run=true needs launcher=slurm: launcher={config.launcher} would really run.")
    if config.hunt_case is not None:
        if config.hunt:
            raise UsageError("hunt_case replays one case, and hunt=true looks for one. Drop either.")
        if (rank := Case.parse(config.hunt_case).rank) is not None and rank >= config.world_size:
            raise UsageError(f"hunt_case names rank {rank}, which world_size={config.world_size} does not have.")
    return config


def _check_resharding(config: Config, size: int) -> None:
    if config.resume is None:
        raise UsageError(f"resume_world_size={size} needs the step to resume at, as in resume=1.")
    if config.strategy not in SHARDED:
        raise UsageError(
            f"resume_world_size needs strategy=fsdp or torchrec: strategy={config.strategy} has no shards."
        )
    if size >= config.world_size:
        raise UsageError(
            f"resume_world_size={size} must be below world_size={config.world_size}. "
            "Each of the two sizes loads a checkpoint of the other, so make world_size the larger one."
        )


def _check_torchrec(config: Config) -> None:
    if config.dtype != "fp32" and not config.autocast:
        raise UsageError(
            f"dtype={config.dtype} cannot cast the tables of strategy=torchrec, whose own configs set their type. "
            "Set autocast=true, or dtype=fp32."
        )
    if config.hunt or config.hunt_case is not None:
        raise UsageError(
            "The hunt rewrites the ids of Embedding and EmbeddingBag modules, which strategy=torchrec replaces. "
            "Hunt with strategy=ddp."
        )


def plain(key: str, value: object) -> Any:
    """A copy of `value` made only of what YAML can hold, so that the saved config repeats the run."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # `str()` of an enum's member would give its name, not its value.
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        return [plain(key, item) for item in value]
    if isinstance(value, Mapping):
        return {name: plain(f"{key}.{name}", item) for name, item in value.items()}
    if key.startswith("workload"):
        raise UsageError(
            f"{key} must be a number, a string, a path, a list or a dict, not a {type(value).__name__}. "
            "To pass other objects, build the workload yourself and give the instance to rig.run."
        )
    return value  # The key's own rule has the better message.


def check_slurm_key(name: object) -> None:
    if name not in SLURM_KEYS:
        raise UsageError(f"{unknown('slurm key', name, SLURM_KEYS)} Other sbatch options go under slurm.options.")


def _workload(arguments: dict[Any, Any]) -> Any:
    for name in arguments:
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"workload has the key {name!r}, which cannot be the name of a constructor's argument.")
    target = arguments.get("_target_")
    if "_target_" in arguments and not (isinstance(target, str) and _DOTTED_NAME.fullmatch(target)):
        raise wrong("workload._target_", "the dotted name of a class, such as my_model.Recsys", target)
    return plain("workload", arguments)


def _slurm(values: dict[Any, Any]) -> dict[str, Any]:
    for name in values:
        check_slurm_key(name)
    checked = convert(Slurm, Config().slurm | values, "slurm.{}".format, from_text=True)
    return checked | {"options": _sbatch_options(checked["options"])}


def _sbatch_options(values: dict[Any, Any]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for given, setting in values.items():
        key, name = f"slurm.options.{given}", str(given).lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise UsageError(f"slurm.options: {given!r} is not the long name of an sbatch option.")
        if name.replace("-", "_") in SLURM_KEYS:
            raise UsageError(f"{key} has a key of its own. Set slurm.{name.replace('-', '_')}.")
        if name in _RESERVED_OPTIONS:
            raise UsageError(f"{key}: the rig sets sbatch's --{name} itself. Leave it out.")
        if name == "job-name" and "," in str(setting):
            raise UsageError(f"{key}: squeue cannot find a job whose name has a comma. Choose another name.")
        if setting is not None and setting is not False:
            options[name] = setting is True or convert_value(key, setting, Text)
    return options
