"""Checks how tables are set up: their ties, their first weights, their padding rows, and the rows that train."""

from dataclasses import replace
from itertools import product

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.report.wording import count
from rig.store.events import FreeRows, LookedUp, PaddingUsed, TensorInfo, Unfrozen, Untied

_FEWEST_LOOKUPS = _FEWEST_UPDATES = 3
_MOST_LOOKUPS = 256  # of a table, for each rank


class TableCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lookups: dict[str, list[LookedUp]] = {}
        self._tables: dict[str, TensorInfo] = {}
        self._free: dict[str, dict[int, list[FreeRows]]] = {}  # by name and rank

    def finish(self) -> Outputs:
        """Biases and positions often start at zero, but then another table tells the tokens apart."""
        wide = {name: each[0] for name, each in self._lookups.items() if self._tables[name].shape[1:] > (1,)}
        if wide and all(each.zero for each in wide.values()):
            name, first = next(iter(wide.items()))
            message = f"{name} starts with all rows zero, and no other table tells its ids apart."
            yield self.at(0, first, RawFinding("step.zero-table", message, name, where=self._tables[name].where))
        yield from self._idle_rows()
        for name, lookups in self._lookups.items():
            if (
                len(lookups) >= _FEWEST_LOOKUPS
                and len({each.residue for each in lookups}) == 1
                and lookups[0].residue is not None
            ):
                message = (
                    f"The ids for {name} lie at multiples of 4 from each other, so most of its rows are never used."
                )
                yield self.at(
                    0, lookups[0], RawFinding("data.ids-rounded", message, name, where=self._tables[name].where)
                )
            if (field := _overlapping_field(lookups)) is not None:
                message = f"Columns {field} and {field + 1} of the ids use some of the same rows of {name}."
                yield self.at(
                    0, lookups[0], RawFinding("data.fields-share-rows", message, name, where=self._tables[name].where)
                )

    def _idle_rows(self) -> Outputs:
        """If some rows get a gradient only now and then, the idle ones may be rare tokens too."""
        for name, by_rank in self._free.items():
            rank, seen = next(iter(by_rank.items()))
            last, alike = seen[-1], len({(each[-1].idle, each[-1].first) for each in by_rank.values()}) == 1
            if alike and len(seen) >= _FEWEST_UPDATES and 0 < last.steady == last.free - last.idle < last.free:
                message = (
                    f"The script puts back all but {count(last.free, 'row')} of {name} after each update. Of those, "
                    f"{last.steady:,} got a gradient in each of the first steps, and {last.idle:,} in none, "
                    f"first row {last.first:,}."
                )
                raw = RawFinding("step.idle-rows", message, name, where=self._where(rank, name))
                yield replace(self.at(rank, seen[0], raw), step=max(0, seen[0].step - 1))

    def _where(self, rank: int, name: str) -> str | None:
        return table.where if (table := self._tables.get(name) or self.ranks[rank].tensors.get(name)) else None

    def _overlapping_slices(self, step: PairedStep) -> Outputs:
        """Tables may take the same columns, or some of another's. Those of one size may have one vocabulary."""
        slices = {
            (rank, each.name, each.columns): each
            for rank, each in step.of(LookedUp)
            if each.columns and each.name in self._tables
        }
        for (rank, other, (matrix, left, right)), (own, name, (same, start, stop)) in product(slices, repeat=2):
            overlap = (rank, matrix) == (own, same) and left < start < right < stop
            if overlap and self._tables[name].shape[0] != self._tables[other].shape[0]:
                message = f"{other} looks up the columns {left}:{right} of the ids, and {name} {start}:{stop}."
                raw = RawFinding("data.columns-overlap", message, name, where=self._where(rank, name))
                yield self.at(rank, slices[rank, name, (same, start, stop)], raw)

    def see(self, step: PairedStep) -> Outputs:
        for rank, lookup in step.of(LookedUp):
            if table := self.ranks[rank].tensors.get(lookup.name):
                self._tables[lookup.name] = table
                if len(seen := self._lookups.setdefault(lookup.name, [])) < _MOST_LOOKUPS * len(self.ranks):
                    seen.append(lookup)
        yield from self._overlapping_slices(step)
        for rank, free in step.of(FreeRows):
            self._free.setdefault(free.name, {}).setdefault(rank, []).append(free)
        for rank, unfrozen in step.of(Unfrozen):
            message = f"{unfrozen.name} has replaced a frozen table, and is trained."
            yield self.at(rank, unfrozen, RawFinding("step.unfrozen", message, unfrozen.name, where=unfrozen.where))
        for rank, untied in step.of(Untied):
            message = f"{untied.name} was tied to {untied.other}, and they now train as two parameters."
            raw = RawFinding("step.untied", message, untied.name, where=untied.where)
            yield self.at(rank, untied, raw.as_error(not untied.assigned))
        for rank, padding in step.of(PaddingUsed):
            message = f"The padding row {padding.row} of {padding.name} is not zero, and the loss depends on it."
            raw = RawFinding("step.padding-not-zero", message, padding.name, where=self._where(rank, padding.name))
            if padding.masked is not None:
                message = f"The model masks the id {padding.masked} and uses {padding.row}, which is the `padding_idx`."
                raw = replace(raw, code="step.wrong-padding", message=message)
            yield self.at(rank, padding, raw)


def _overlapping_field(lookups: list[LookedUp]) -> int | None:
    """Columns count as fields if their ranges follow each other, and each meets at most its neighbours, in one row."""
    if len(lookups) < _FEWEST_LOOKUPS or len({len(each.lowest) for each in lookups}) > 1:
        return None
    low = [min(column) for column in zip(*(each.lowest for each in lookups), strict=True)]
    high = [max(column) for column in zip(*(each.highest for each in lookups), strict=False)]
    gaps = [start - end for end, start in zip(high, low[1:], strict=False)]
    sizes = {end - start for start, end in zip(low, high, strict=False)}  # shifted positions all have one size
    return gaps.index(0) if 0 in gaps and min(gaps) == 0 and len(sizes) > 1 and min(sizes) > 0 else None
