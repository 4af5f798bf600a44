"""Each update must be like the last one in all that the checks tell apart on one rank."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from rig.checks.ranks import RankState
from rig.checks.steady.condition import Condition, Flags, Windows, as_before
from rig.store.events import Replicated, Updated, Updating
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import Column, Template

_LEAST_STEP, _LEAST_IN_HALF = 1e-5, 1e-8


def least_step(is_half: bool) -> float:
    """fp32 may round a smaller one away, or its gradient is only rounding."""
    return _LEAST_IN_HALF if is_half else _LEAST_STEP


@dataclass(frozen=True)
class _Columns:
    used: list[int]  # of all that follow, and the gradients' fingerprints, which determine their peaks
    peaks: list[int]
    pairs: list[tuple[int, int]]  # weights before and after an update
    kept: list[tuple[int, int, int, int]]  # those, the weights before the next update, and the steps between the two
    sized: list[tuple[int, int, int, int]]  # weights before and after, the learning rate, and the gradient's peak
    least: list[float]  # for each of those
    numbers: list[int]  # learning rates and step counts
    fixed: list[int]  # the settings of fused optimizers, which are compared with those that the script gave
    own_peaks: list[int]  # of the gradients that have no fingerprint, as a fused table's


class Updates(Condition):
    """A gradient is zero or not, weights change or not, between updates or in them, and a rate keeps its sign."""

    def __init__(self, windows: Windows, ranks: Mapping[int, RankState], learning: Mapping[int, Set[str]]) -> None:
        """`learning` has each rank's parameters that are known to learn.

        No check asks any more whether their gradients are zero, or their updates change them. For a shard or a share
        of a table, that varies from step to step.
        """
        # `Equalities` keeps replicas equal, so one of them is enough. It knows a peak only by its fingerprint.
        firsts, columns_of = dict[object, tuple[int, _Columns]](), cache(_columns)
        for rank, window in windows.items():
            state = ranks[rank]
            frozen = (name for name, each in state.tensors.items() if not each.trainable)  # they must get no gradient
            names = frozenset(learning.get(rank, ())).difference(frozen)
            half = frozenset(filter(state.is_half, state.tensors))
            columns = columns_of(window.template, names, half)
            used = window.template.section(window.rows, "exact")[:, columns.used]
            key = rank if columns.own_peaks or state.shardings else (id(columns), used.tobytes())
            firsts.setdefault(key, (rank, columns))
        self._columns = dict(firsts.values())

    def see(self, rank: int, window: Window) -> int:
        if (columns := self._columns.get(rank)) is None:
            return len(window.rows)
        exact, peaks = (window.template.section(window.rows, each) for each in ("exact", "peak"))
        pattern = np.hstack(list(_pattern(columns, exact, peaks)))
        return min(as_before(pattern), count_until((exact[:, columns.fixed] != exact[0, columns.fixed]).any(axis=1)))


def _pattern(columns: _Columns, exact: Any, peaks: Any) -> Iterator[Flags]:
    now = exact[1:]
    yield peaks[1:, columns.peaks] == 0
    before, after = np.array(columns.pairs, np.intp).reshape(-1, 2).T
    yield now[:, before] == now[:, after]
    last, left, found, lag = np.array(columns.kept, np.intp).reshape(-1, 4).T
    rows = np.arange(1, len(exact))[:, None] - lag
    written = now[:, found] != exact[rows, left]
    yield from (written, written & (now[:, found] == exact[rows, last]))
    numbers = now.view("<f8")[:, columns.numbers]
    yield from (numbers == 0, numbers < 0, numbers == 1)
    before, after, rate, peak = np.array(columns.sized, np.intp).reshape(-1, 4).T
    with np.errstate(all="ignore"):
        lost = (now[:, before] == now[:, after]) * now.view("<f8")[:, rate] * peaks[1:, peak]
    yield lost > np.array(columns.least)


def _columns(template: Template, learning: Set[str], half: Set[str]) -> _Columns:
    found = _Columns([], [], [], [], [], [], [], [], [])
    # A finding under DataParallel depends on a zero gradient, and one with a custom optimizer on a change.
    if template.columns_of(Replicated) or any(each.custom for each in template.columns_of(Updating)):
        learning = frozenset()
    made: dict[str, list[tuple[int, int]]] = defaultdict(list)  # the weights before and after each whole reading
    begun: dict[str, tuple[Any, Any]] = {}
    for event in template.columns[0]:
        if isinstance(event, Updating):
            begun |= {each.name: (event, each) for each in event.parameters}
            found.numbers.extend(_in_row(*(group.get("lr") for group in event.groups)))
            gradients = [each.gradient for each in event.parameters if each.gradient and each.name not in learning]
            found.peaks.extend(_in_row(*(each.peak for each in gradients)))
            found.used.extend(_in_row(*(each.fingerprint for each in gradients)))
            found.own_peaks.extend(_in_row(*(each.peak for each in gradients if not _in_row(each.fingerprint))))
            if any(each.fused for each in event.parameters):
                found.fixed.extend(_in_row(*(value for group in event.groups for value in group.values())))
        for after in event.parameters if isinstance(event, Updated) else ():
            found.numbers.extend(_in_row(after.state.get("step")))
            updating, before = begun.pop(after.name, (None, None))
            if before is None or (before.period > 1 and not updating.custom):
                continue
            if after.name in learning and before.share is not None:  # the next update reads other rows
                continue
            if len(weights := _in_row(before.swept, after.weights)) == 2:
                made[after.name].append((weights[0], weights[1]))
                group = updating.groups[before.group] if before.group < len(updating.groups) else {}
                size = _in_row(group.get("lr"), before.gradient and before.gradient.peak)
                if len(size) == 2 and after.name not in learning:
                    found.sized.append((weights[0], weights[1], size[0], size[1]))
                    found.least.append(least_step(after.name in half))
    for name, updates in made.items():
        found.pairs.extend(() if name in learning else updates)
        found.kept.extend((*updates[index - 1], before, not index) for index, (before, _) in enumerate(updates))
        found.used.extend(each for pair in updates for each in pair)
    found.used.extend([*found.numbers, *found.fixed])
    return found


def _in_row(*values: object) -> list[int]:
    return [each for each in values if isinstance(each, Column)]
