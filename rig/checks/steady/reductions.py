"""Each reduction must have the outcome that the last one had, with the reduction check's tolerance for each tensor."""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rig.checks import sketches
from rig.checks.steady.condition import Condition, Indices, Windows, as_before, indices
from rig.store.events import Reduced, Reduction
from rig.store.segments import count_until
from rig.store.steps import Window
from rig.store.templates import SKETCH, Column

Numbers = NDArray[np.float64]
_MARGIN = 0.999  # sums in another order round differently
_OTHER, _MEAN, _UNSEEN, _UNREDUCED, _COARSE, _VERY_COARSE = range(6)


@dataclass
class _Sum:
    """One reduction of one tensor."""

    number: int
    excused: bool
    by_hand: bool
    first: Reduction  # the lowest rank's
    finite: bool = True
    ranks: set[int] = field(default_factory=set)
    parts: tuple[dict[str, int], dict[str, int]] = field(default_factory=lambda: ({}, {}))  # local, reduced


@dataclass(frozen=True)
class _Side:
    """A rank's sketches from before, or from after, the reductions."""

    parts: Indices | slice
    new: Indices  # the sketches that are the first of their parts
    new_parts: Indices


@dataclass(frozen=True)
class _Rank:
    sums: Indices | slice
    columns: Indices | slice  # of the sizes and repeats
    sides: list[_Side]
    sketches: list[Indices | slice]


class Reductions(Condition):
    def __init__(
        self, windows: Windows, key: Callable[[int, Reduced, str], Hashable], reported: Container[tuple[str, str]]
    ) -> None:
        """`key` is equal for the records of one reduction. Each (`by`, name) in `reported` has its finding already."""
        sums: dict[Hashable, _Sum] = {}
        self._owners: tuple[list[int], list[int]] = [], []  # of each part: its sum
        self._ranks: dict[int, _Rank] = {}
        self._holders: list[int] = []  # of each local part
        self._ambiguous = False
        for rank, window in windows.items():
            indexes, own = window.template.section(window.rows[1], "exact").tolist(), list[tuple[_Sum, Any]]()
            for event in window.template.columns_of(Reduced):
                known = Reduced(by=event.by, index=indexes[event.index], gradients=[])
                for each in event.gradients:
                    if (total := sums.get(name := key(rank, known, each.name))) is None:
                        excused = (event.by, each.name) in reported
                        total = sums[name] = _Sum(len(sums), excused, event.by == "hand", each)
                    elif each.dtype != total.first.dtype or each.factor != total.first.factor or rank in total.ranks:
                        self._ambiguous = True
                    total.ranks.add(rank)
                    if isinstance(each.local, Column) and isinstance(each.reduced, Column):
                        own.append((total, each))
                    else:
                        total.finite = False
            self._ranks[rank] = self._plan(own)
        self._sums = list(sums.values())
        self._by_hand = any(each.by_hand for each in self._sums)
        self._in_half = any(each.first.dtype == "float16" for each in self._sums)  # only then does the size matter
        self.bytes_per_step = 8 * (SKETCH + 1) * (2 * len(self._owners[0]) + len(self._owners[1]))
        self.start(0)

    def _plan(self, own: list[tuple[_Sum, Any]]) -> _Rank:
        sides = []
        for side, (owners, name) in enumerate(zip(self._owners, ("local_part", "reduced_part"), strict=True)):
            known = len(owners)
            parts = []
            for total, each in own:
                parts.append(part := total.parts[side].setdefault(getattr(each, name), len(owners)))
                if part == len(owners):
                    owners.append(total.number)
            new = np.flatnonzero(np.array(parts, np.intp) >= known)
            sides.append(_Side(indices(parts), new, np.array(parts, np.intp)[new]))
            if not side:
                self._holders += [0] * (len(owners) - known)
                for part in parts:
                    self._holders[part] += 1
        columns = [indices([getattr(each, name) // SKETCH for _, each in own]) for name in ("local", "reduced")]
        return _Rank(indices([total.number for total, _ in own]), indices([e.size for _, e in own]), sides, columns)

    def start(self, steps: int) -> None:
        self._totals = np.zeros((steps, len(self._owners[0]), SKETCH))
        self._firsts = [np.zeros((steps, len(owners), SKETCH)) for owners in self._owners]
        self._spreads = [np.zeros((steps, len(owners))) for owners in self._owners]  # around each part's first
        self._repeats, self._sizes = np.ones((steps, len(self._sums))), np.full((steps, len(self._sums)), np.inf)
        self._previous: tuple[Any, Any] = None, None

    def see(self, rank: int, window: Window) -> int:
        own, rows, section, steps = self._ranks[rank], window.rows, window.template.section, len(window.rows)
        local = section(rows, "local").reshape(steps, -1, SKETCH)[:, own.sketches[0]]
        reduced = section(rows, "reduced").reshape(steps, -1, SKETCH)[:, own.sketches[1]]
        self._totals[:steps, own.sides[0].parts] += local
        if self._by_hand:
            self._note_spread(0, own.sides[0], local)
        parts, earlier = self._previous
        if not (
            isinstance(parts, slice) and _is_same(parts, own.sides[1].parts) and (earlier[:steps] == reduced).all()
        ):
            self._note_spread(1, own.sides[1], reduced)
            self._previous = own.sides[1].parts, reduced
        self._repeats[:steps, own.sums] = np.maximum(
            self._repeats[:steps, own.sums], section(rows, "repeats")[:, own.columns]
        )
        if self._in_half:
            sizes = section(rows, "size")[:, own.columns]
            self._sizes[:steps, own.sums] = np.minimum(self._sizes[:steps, own.sums], sizes)
        return 2 if self._ambiguous else steps

    def _note_spread(self, index: int, side: _Side, values: NDArray[Any]) -> None:
        firsts, spreads = self._firsts[index][: len(values)], self._spreads[index][: len(values)]
        if len(side.new) == values.shape[1]:
            firsts[:, side.parts] = values
            return
        firsts[:, side.new_parts] = values[:, side.new]
        distance = _distance(firsts[:, side.parts, :-1] - values[..., :-1])
        spreads[:, side.parts] = np.maximum(spreads[:, side.parts], distance)

    def finish(self, steps: int) -> int:
        with np.errstate(all="ignore"):
            outcomes = self._outcomes(steps)
        outcomes[:, [each.excused or not each.finite or len(each.ranks) == 1 for each in self._sums]] = _MEAN
        return min(as_before(outcomes[1:]), max(2, count_until((outcomes == _OTHER).any(axis=1))))

    def _outcomes(self, steps: int) -> NDArray[np.int64]:
        """As `ReductionCheck._compare` decides. Its branches for a gradient that is not the mean are `_OTHER`."""
        holders, firsts = np.array(self._holders, float), [each.first for each in self._sums]
        wanted, wanted_norm = self._whole(0, self._totals[:steps] / holders[:, None])
        factor = np.array([each.factor for each in firsts])
        wanted, wanted_norm = wanted * factor[:, None], wanted_norm * abs(factor)
        got, got_norm = self._whole(1, self._firsts[1][:steps])
        ranks, repeats = self._by_sum(np.maximum, 0, holders[None]), self._repeats[:steps]
        dtypes, norm = np.array([each.dtype for each in firsts], str), np.maximum(wanted_norm, got_norm)
        relative, tolerance = np.zeros_like(norm), np.zeros_like(norm)
        for dtype in set(dtypes.tolist()):
            own = np.s_[:, dtypes == dtype]
            relative[own] = sketches.relative_tolerance(dtype, ranks[own], repeats[own])
            tolerance[own] = _MARGIN * sketches.tolerance(
                dtype, ranks[own], repeats[own], self._sizes[:steps][own], wanted_norm[own], norm[own]
            )
        spreads = [self._by_sum(np.maximum, side, self._spreads[side][:steps]) for side in (0, 1)]
        unseen = np.array([each.by_hand for each in self._sums], bool) & (spreads[0] <= tolerance)
        unseen &= (norm > 0) | np.array([each.share is None for each in firsts], bool)
        scale = (got * wanted).sum(axis=2) / np.square(wanted).sum(axis=2)
        summed = got_norm > _MARGIN * 2.5 * np.sqrt(repeats) * wanted_norm
        divided_twice = (ranks > 8 * repeats) & (scale * ranks > 0.49) & (scale * ranks < 2.01)
        coarse = np.where(2.5 * np.sqrt(repeats) < ranks, _COARSE, _VERY_COARSE)
        return np.select(
            [
                relative > sketches.MOST_TOLERANCE,
                spreads[1] * _MARGIN**2 > tolerance,
                (spreads[1] <= tolerance) & (_distance(got - wanted) <= tolerance),
            ],
            [np.where(summed | divided_twice, _OTHER, coarse), _UNREDUCED, np.where(unseen, _UNSEEN, _MEAN)],
            _OTHER,
        )

    def _whole(self, side: int, parts: Numbers) -> tuple[Numbers, Numbers]:
        """The projections and the norm of each whole tensor."""
        return self._by_sum(np.add, side, parts[..., :-1]), np.sqrt(self._by_sum(np.add, side, parts[..., -1] ** 2))

    def _by_sum(self, combine: np.ufunc, side: int, parts: Numbers) -> Numbers:
        owners, result = (
            np.array(self._owners[side], np.intp),
            np.zeros((len(parts), len(self._sums), *parts.shape[2:])),
        )
        order = owners.argsort(kind="stable")
        sums, starts = np.unique(owners[order], return_index=True)
        if len(sums):
            result[:, sums] = combine.reduceat(parts[:, order], starts, axis=1)
        return result


def _is_same(one: slice, other: Indices | slice) -> bool:
    return isinstance(other, slice) and one == other


def _distance(gaps: Numbers) -> Numbers:
    return np.asarray(np.square(gaps).mean(axis=-1) ** 0.5)
