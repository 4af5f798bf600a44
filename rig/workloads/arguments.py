"""Checks of the workloads' constructor arguments. Each returns the value, or raises a ValueError that names it."""

import math
from collections.abc import Collection, Iterable

MIN_BATCH_SIZE = 8
"""A sample for each of the 8 GPUs of a node."""


def integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return value


def integers(name: str, values: object, minimum: int = 1) -> tuple[int, ...]:
    items = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else ()
    if not items:
        raise ValueError(f"{name} must be a list of one or more integers, not {values!r}")
    return tuple(integer(f"{name}[{i}]", item, minimum) for i, item in enumerate(items))


def batch_size(value: object) -> int:
    return integer("batch_size", value, MIN_BATCH_SIZE)


def learning_rate(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()
