"""Turns the values that users typed into a `Config`, or says which one is wrong."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any, get_args

from rig.config import schema, settings
from rig.config.hunt_case import Case
from rig.config.schema import Config
from rig.config.spelling import unknown
from rig.errors import UsageError

_DOTTED_NAME = re.compile(r"[\w-]+(\.[\w-]+)+")  # importlib takes a file named my-model.py.
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def validate(values: Mapping[str, Any], explicit: Collection[str]) -> Config:
    """Check each value, then the combinations. `explicit` names the keys that the caller set, not a file."""
    checked = {key: _RULES[key](key, value) for key, value in values.items()}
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
    if config.backend == "nccl" and config.device == "cpu":
        raise UsageError("backend=nccl cannot run on device=cpu. Set backend=gloo, or device=cuda or device=virtual.")
    if config.autocast and config.dtype == "fp32":
        raise UsageError("autocast=true does nothing with dtype=fp32. Set dtype=bf16 or dtype=fp16, or autocast=false.")
    if config.resume is not None and config.resume >= config.steps:
        raise UsageError(f"resume={config.resume} names a step that steps={config.steps} does not reach.")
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


def _wrong(key: str, wanted: str, value: object) -> UsageError:
    shown = "empty" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    return UsageError(f"{key} must be {wanted}, but is {shown}.")


def _choice(key: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise _wrong(key, f"one of {', '.join(choices)}", value)
    if value.strip().lower() not in choices:
        raise UsageError(unknown(key, value, choices))
    return value.strip().lower()


def _number(value: object) -> float:
    """NaN for what is no number. Strings count, since `${oc.env:NAME}` yields nothing else."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def _integer(key: str, value: object, low: int, high: float = math.inf) -> int:
    number = _number(value)
    if not (number.is_integer() and low <= number <= high):
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise _wrong(key, f"a whole number {limits}", value)
    return int(number)


def _seconds(key: str, value: object) -> float:
    if not 0 < _number(value) < math.inf:
        raise _wrong(key, "a finite number of seconds above 0", value)
    return _number(value)


def _optional(key: str, value: object, rule: Callable[[str, object], Any]) -> Any:
    return None if value is None else rule(key, value)


def _fraction(key: str, value: object) -> float:
    if not 0 <= _number(value) < 1:
        raise _wrong(key, "a relative error from 0 to below 1", value)
    return _number(value)


def _flag(key: str, value: object) -> bool:
    if not isinstance(value, bool | str) or str(value).strip().lower() not in _TRUTH:
        raise _wrong(key, "true or false", value)
    return _TRUTH[str(value).strip().lower()]


def _folder(key: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise _wrong(key, "a folder's path (in quotes, if it looks like a number), or null for a fresh folder", value)
    return os.path.expanduser(value)  # noqa: PTH111 - Path.expanduser raises on a folder named like `~draft`.


def _line(key: str, value: object) -> str:
    if isinstance(value, list | dict):
        raise _wrong(key, "one line of text (in quotes, if it holds a colon or brackets)", value)
    return "" if value is None else " ".join(str(value).split())


def _codes(key: str, value: object, tensors: bool) -> list[str]:
    entries = [] if value is None else [value] if isinstance(value, str) else value
    wanted = "a list of CODE or CODE:TENSOR patterns (no space after the colon)" if tensors else "a list of codes"
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise _wrong(key, wanted, value)
    split = [[part.strip() for part in entry.split(":", 1)] for entry in entries]
    if not all(all(parts) for parts in split):
        raise _wrong(key, f"{wanted}, or [] for none", value)
    return [":".join(parts) for parts in split]


def _workload(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(key, "a mapping of _target_ and the constructor's arguments", value)
    for name in value:
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"{key} has the key {name!r}, which cannot be the name of a constructor's argument.")
    target = value.get("_target_")
    if "_target_" in value and not (isinstance(target, str) and _DOTTED_NAME.fullmatch(target)):
        raise _wrong(f"{key}._target_", "the dotted name of a class, such as my_model.Recsys", target)
    return dict(plain(key, value))


def _text(key: str, value: object) -> str:
    if isinstance(value, bool | list | dict) or value is None or not str(value).strip() or "\0" in str(value):
        raise _wrong(key, "text or a number (in quotes, if it holds a comma)", value)
    return str(value)


def _matching(key: str, value: object, pattern: str, wanted: str) -> str:
    if not re.fullmatch(pattern, _text(key, value), re.IGNORECASE):
        raise _wrong(key, wanted, value)
    return str(value)


def _shell_lines(key: str, value: object) -> list[str]:
    return [_text(key, line) for line in (value if isinstance(value, list) else [] if value is None else [value])]


def _sbatch_options(key: str, value: object) -> dict[str, str | bool]:
    if not isinstance(value, dict):
        raise _wrong(key, "a mapping, set as in slurm.options.reservation=NAME or slurm.options.exclusive=true", value)
    options: dict[str, str | bool] = {}
    for given, setting in value.items():
        name = str(given).lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise UsageError(f"{key}: {given!r} is not the long name of an sbatch option.")
        if name.replace("-", "_") in schema.SLURM_KEYS:
            raise UsageError(f"{key}.{given} has a key of its own. Set slurm.{name.replace('-', '_')}.")
        if name in _RIGS_OWN_OPTIONS:
            raise UsageError(f"{key}.{given}: the rig must decide sbatch's --{name} itself. Leave it out.")
        if name == "job-name" and "," in str(setting):
            raise UsageError(f"{key}.{given}: squeue cannot find a job whose name has a comma. Choose another name.")
        if setting is not None and setting is not False:
            options[name] = setting is True or _text(f"{key}.{given}", setting)
    return options


def _slurm(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(key, "a mapping, set as in slurm.partition=gpu", value)
    for name in value.keys() - _SLURM_RULES.keys():
        raise UsageError(f"{unknown('slurm key', name, _SLURM_RULES)} Other sbatch options go under slurm.options.")
    return {name: _SLURM_RULES[name](f"{key}.{name}", each) for name, each in (Config().slurm | value).items()}


def _optional_form(pattern: str, wanted: str) -> Callable[[str, object], Any]:
    return partial(_optional, rule=partial(_matching, pattern=pattern, wanted=wanted))


_RIGS_OWN_OPTIONS = ("array", "chdir", "error", "ntasks", "open-mode", "output", "parsable", "test-only", "wrap")
_SLURM_RULES: dict[str, Callable[[str, object], Any]] = {
    **dict.fromkeys(("partition", "account", "qos", "constraint"), partial(_optional, rule=_text)),
    **dict.fromkeys(("nodes", "cpus_per_task", "throttle"), partial(_optional, rule=partial(_integer, low=1))),
    "time": _optional_form(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", "minutes, or [DAYS-]HOURS:MINUTES:SECONDS"),
    "gpus": _optional_form(r"\w[\w.+-]*(:\d+)?", "a count, a type or both, as in 4, a100 or a100:4"),
    "mem": _optional_form(r"\d+([KMGT]B?)?", "a size, as in 16G"),
    "setup": _shell_lines,
    "options": _sbatch_options,
    "dry_run": _flag,
    "wait": _flag,
}
_RULES: dict[str, Callable[[str, object], Any]] = {
    "workload": _workload,
    "strategy": partial(_choice, choices=get_args(schema.Strategy)),
    "world_size": partial(_integer, low=1, high=schema.MAX_WORLD_SIZE),
    "device": partial(_choice, choices=get_args(schema.Device)),
    "backend": partial(_choice, choices=get_args(schema.Backend)),
    "dtype": partial(_choice, choices=get_args(schema.Dtype)),
    "autocast": _flag,
    "launcher": partial(_choice, choices=get_args(schema.Launcher)),
    "steps": partial(_integer, low=1),
    "seed": partial(_integer, low=0, high=schema.MAX_SEED),
    "timeout": _seconds,
    "out": _folder,
    "expect": partial(_codes, tensors=False),
    "parity": _flag,
    "tolerance": partial(_optional, rule=_fraction),
    "resume": partial(_optional, rule=partial(_integer, low=1)),
    "hunt": _flag,
    "hunt_case": partial(_optional, rule=lambda key, value: str(value)),
    "strict": _flag,
    "silence": partial(_codes, tensors=True),
    "promote": partial(_codes, tensors=True),
    "require": settings.families,
    "check": settings.modules,
    "description": _line,
    "slurm": _slurm,
}
