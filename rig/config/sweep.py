"""Expands `--multirun` overrides, in Hydra's own grammar, into one validated config for each combination."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.types import ChoiceSweep, Glob, Override, RangeSweep
from hydra.errors import HydraException

from rig.config.command_line import read_override
from rig.config.compose import compose_in
from rig.config.library import Library
from rig.config.schema import Config
from rig.config.spelling import unknown
from rig.errors import UsageError, prefixed

MAX_CELLS = 10_000


@dataclass(frozen=True)
class Variant:
    settings: dict[str, str]
    """The swept keys, with this combination's values."""
    config: Config
    by_glob: bool = False
    """A pattern chose its scenario, so the user did not ask for it by name."""


def expand(overrides: Sequence[str], config_dirs: Sequence[Path] = ()) -> list[Variant]:
    library = Library(config_dirs)
    axes = {index: values for index, each in enumerate(overrides) if (values := _values(each, library)) is not None}
    keys = [argument.partition("=")[0] for argument in overrides]
    bare = [key.strip("+~") for key in keys]
    for index in axes:
        if bare.count(bare[index]) > 1:
            raise UsageError(f"{bare[index]} is swept and also given again. Give it once, with all of its values.")
    if (size := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise UsageError(f"this sweep has {size:,} cells, and the limit is {MAX_CELLS:,}. Split it into several.")
    by_glob = any(bare[i] == "scenario" and isinstance(read_override(overrides[i])._value, Glob) for i in axes)
    variants = []
    for combination in product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        settings = {bare[index]: value for index, value in chosen.items()}
        arguments = [f"{keys[i]}={chosen[i]}" if i in chosen else each for i, each in enumerate(overrides)]
        with in_cell(settings):
            variants.append(Variant(settings, compose_in(library, arguments), by_glob))
    _require_one_launcher(variants)
    return variants


def in_cell(settings: dict[str, str]) -> AbstractContextManager[None]:
    return prefixed(f"in the cell {_label(settings)}: " if settings else "")


def _label(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _values(argument: str, library: Library) -> list[str] | None:
    """None unless the argument is a sweep. If it does not parse, `compose_in` reports that."""
    try:
        override = read_override(argument)
    except HydraException:
        return None
    key = override.key_or_group
    if not override.is_sweep_override() or key.startswith("slurm."):
        return None
    if key in ("out", "launcher", "slurm"):
        raise UsageError(f"{argument}: {key} cannot be swept, since all cells share it.")
    values = _sweep_values(override, library)
    if not values:
        raise UsageError(f"{argument} has no values, so the sweep would run nothing.")
    if len(values) > MAX_CELLS:
        raise UsageError(f"{argument} alone has more values than a sweep's limit of {MAX_CELLS:,} cells.")
    return values


def _sweep_values(override: Override, library: Library) -> list[str]:
    key, sweep = override.key_or_group, override._value
    if isinstance(sweep, Glob):
        if not (names := library.names(key)):
            raise UsageError(f"glob() chooses among a group's files, as in +scenario=glob(*), and {key} is no group.")
        if not (matches := sweep.filter(names)):
            raise UsageError(f"glob() matches nothing: {unknown(key, ','.join(sweep.include), names)}")
        return matches
    if not isinstance(sweep, ChoiceSweep | RangeSweep):
        raise UsageError(f"{override.input_line}: an interval has infinitely many values. Use range() or a list.")
    # Without shuffle(), so that the same command line gives the same cells again.
    in_order = replace(override, _value=replace(sweep, shuffle=False))
    try:
        return list(islice(in_order.sweep_string_iterator(), MAX_CELLS + 1))
    except (ValueError, ArithmeticError, HydraException):
        raise UsageError(f"{override.input_line}: range() takes finite numbers, and a step that is not 0.") from None


def _require_one_launcher(variants: Sequence[Variant]) -> None:
    first = variants[0]
    for variant in variants:
        for key in ("launcher", "slurm", *(() if first.config.out_is_timed else ("out",))):
            if getattr(variant.config, key) != getattr(first.config, key):
                raise UsageError(
                    f"{key} differs between the cells {_label(first.settings)} and {_label(variant.settings)}, and all "
                    "must share it. Set it on the command line, without references to swept keys."
                )
