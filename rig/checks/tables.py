"""Checks how tables are set up: their ties, their first weights, their padding rows, and the rows of their fields."""

from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.store.events import LookedUp, PaddingUsed, TensorInfo, Unfrozen, Untied

_FEWEST_LOOKUPS = 3


class TableCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lookups: dict[str, list[LookedUp]] = {}
        self._tables: dict[str, TensorInfo] = {}

    def finish(self) -> Outputs:
        """Biases and positions often start at zero, but then another table tells the tokens apart."""
        wide = {name: each[0] for name, each in self._lookups.items() if self._tables[name].shape[1:] > (1,)}
        if wide and all(each.zero for each in wide.values()):
            name, first = next(iter(wide.items()))
            message = f"{name} starts with all rows zero, and no other table tells its ids apart."
            yield self.at(0, first, RawFinding("step.zero-table", message, name, where=self._tables[name].where))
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

    def see(self, step: PairedStep) -> Outputs:
        for rank, lookup in step.of(LookedUp):
            if table := self.ranks[rank].tensors.get(lookup.name):
                self._tables[lookup.name] = table
                self._lookups.setdefault(lookup.name, []).append(lookup)
        for rank, unfrozen in step.of(Unfrozen):
            message = f"{unfrozen.name} has replaced a frozen table, and is trained."
            yield self.at(rank, unfrozen, RawFinding("step.unfrozen", message, unfrozen.name, where=unfrozen.where))
        for rank, untied in step.of(Untied):
            message = f"{untied.name} was tied to {untied.other}, and they now train as two parameters."
            raw = RawFinding("step.untied", message, untied.name, where=untied.where)
            yield self.at(rank, untied, raw.as_error(not untied.assigned))
        for rank, padding in step.of(PaddingUsed):
            table = self.ranks[rank].tensors.get(padding.name)
            message = f"The padding row {padding.row} of {padding.name} is not zero, and the loss depends on it."
            raw = RawFinding("step.padding-not-zero", message, padding.name, where=table.where if table else None)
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
