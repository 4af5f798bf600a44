"""Each update must be like the last one in all that the checks tell apart on one rank."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from rig.checks.steady.condition import Condition, Flags, Windows, as_before
from rig.store.events import Updated, Updating
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import Column, Template

LEAST_STEP, LEAST_IN_HALF = 1e-5, 1e-8  # fp32 may round a smaller one away, or its gradient is only rounding


@dataclass(frozen=True)
class _Columns:
    used: list[int]  # of all that follow, and the gradients' fingerprints, which determine their peaks
    pairs: list[tuple[int, int]]  # weights that are compared within a step
    lagged: list[tuple[int, int]]  # and with the step before
    sized: list[tuple[int, int, int, int]]  # weights before and after, the learning rate, and the gradient's peak
    numbers: list[int]  # learning rates and step counts
    fixed: list[int]  # the settings of fused optimizers, which are compared with those that the script gave
    own_peaks: list[int]  # of the gradients that have no fingerprint, as a fused table's


class Updates(Condition):
    """A gradient is zero or not, weights change or not, between updates or in them, and a rate keeps its sign."""

    def __init__(self, windows: Windows) -> None:
        # `Equalities` keeps replicas equal, so one of them is enough. It knows a peak only by its fingerprint.
        firsts, columns_of = dict[object, int](), cache(_columns)
        for rank, window in windows.items():
            columns = columns_of(window.template)
            used = window.template.section(window.rows, "exact")[:, columns.used]
            firsts.setdefault(rank if columns.own_peaks else (window.template, used.tobytes()), rank)
        self._columns = {rank: columns_of(windows[rank].template) for rank in firsts.values()}

    def see(self, rank: int, window: Window) -> int:
        if (columns := self._columns.get(rank)) is None:
            return len(window.rows)
        exact, peaks = (window.template.section(window.rows, each) for each in ("exact", "peak"))
        pattern = np.hstack(list(_pattern(columns, exact, peaks)))
        return min(as_before(pattern), count_until((exact[:, columns.fixed] != exact[0, columns.fixed]).any(axis=1)))


def _pattern(columns: _Columns, exact: Any, peaks: Any) -> Iterator[Flags]:
    now, earlier = exact[1:], exact[:-1]
    yield peaks[1:] == 0
    for pairs, other in ((columns.pairs, now), (columns.lagged, earlier)):
        ours, theirs = np.array(pairs, np.intp).reshape(-1, 2).T
        yield now[:, ours] == other[:, theirs]
    numbers = now.view("<f8")[:, columns.numbers]
    yield from (numbers == 0, numbers < 0, numbers == 1)
    before, after, rate, peak = np.array(columns.sized, np.intp).reshape(-1, 4).T
    with np.errstate(all="ignore"):
        lost = (now[:, before] == now[:, after]) * now.view("<f8")[:, rate] * peaks[1:, peak]
    yield from (lost > LEAST_STEP, lost > LEAST_IN_HALF)


def _columns(template: Template) -> _Columns:
    found = _Columns([], [], [], [], [], [], [])
    made: dict[str, list[tuple[int, int]]] = defaultdict(list)  # the weights before and after each whole reading
    begun: dict[str, tuple[Any, Any]] = {}
    for event in template.columns[0]:
        if isinstance(event, Updating):
            begun |= {each.name: (event, each) for each in event.parameters}
            found.numbers.extend(_in_row(*(group.get("lr") for group in event.groups)))
            gradients = [each.gradient for each in event.parameters if each.gradient]
            found.used.extend(_in_row(*(each.fingerprint for each in gradients)))
            found.own_peaks.extend(_in_row(*(each.peak for each in gradients if not _in_row(each.fingerprint))))
            if any(each.fused for each in event.parameters):
                found.fixed.extend(_in_row(*(value for group in event.groups for value in group.values())))
        for after in event.parameters if isinstance(event, Updated) else ():
            found.numbers.extend(_in_row(after.state.get("step")))
            updating, before = begun.pop(after.name, (None, None))
            if before is None or (before.period > 1 and not updating.custom):
                continue
            if len(weights := _in_row(before.swept, after.weights)) == 2:
                made[after.name].append((weights[0], weights[1]))
                group = updating.groups[before.group] if before.group < len(updating.groups) else {}
                if len(size := _in_row(group.get("lr"), before.gradient and before.gradient.peak)) == 2:
                    found.sized.append((weights[0], weights[1], size[0], size[1]))
    for updates in made.values():
        found.pairs.extend(updates)
        for index, (before, _) in enumerate(updates):
            (found.pairs if index else found.lagged).extend((before, each) for each in updates[index - 1])
    found.used.extend([*found.numbers, *found.fixed, *(each for pair in found.pairs for each in pair)])
    return found


def _in_row(*values: object) -> list[int]:
    return [each for each in values if isinstance(each, Column)]
