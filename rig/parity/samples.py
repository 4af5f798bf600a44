"""Finds the same samples in two runs, by the inputs that their models got."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rig.store.traces import Array, MicroBatch

Batches = Sequence[MicroBatch]
_Rows = list[list[bytes]]  # by micro-batch and sample


@dataclass(frozen=True)
class Samples:
    """One run's samples, in an order that the other run shares."""

    sizes: list[int]  # of the micro-batches
    order: Array  # the positions of those samples that occur only once
    padded_left: bool = False

    @property
    def batches(self) -> Array:
        """The micro-batch of each."""
        return np.take(np.repeat(np.arange(len(self.sizes)), self.sizes), self.order)


def are_same(got: Batches, want: Batches, fed: bool) -> bool:
    """`fed`: the rig supplied the samples, so one input that matches is enough. Offsets, for one, never match."""
    names = _names(got, want)
    sharded = {name for name in names if _sharded(got, want, name)}
    varied = {name for name in sharded if _is_varied([each.inputs[name] for each in want])}
    if any(fed or want[0].inputs[name].dtype.kind == "i" for name in varied):
        return True
    return bool(names) and all(name in sharded or _is_replicated(got, want, name) for name in names)


def have_same_rows(got: Batches, want: Batches) -> bool:
    """Whichever micro-batch or rank got them, as in a pipeline. Its activations are no samples."""
    ours, theirs = (
        [v for each in side for name, v in each.inputs.items() if name not in each.received] for side in (got, want)
    )
    rows = [{row.tobytes() for each in side for row in each} for side in (ours, theirs)]
    return bool(theirs) and _is_varied(theirs) and rows[0] == rows[1]


def overlap(ranks: Sequence[Batches]) -> bool:
    """Whether a quarter of the first rank's samples also go to another, though they are far rarer on one rank."""
    first, *others = ([sample for batch in each for sample in _samples(batch)] for each in ranks)
    shared, repeated = len(set(first) & {each for other in others for each in other}), len(first) - len(set(first))
    return shared > 0 and 4 * shared >= len(first) and 4 * repeated * len(others) < shared


def _samples(batch: MicroBatch) -> list[tuple[bytes, ...]]:
    inputs = list(batch.inputs.values())
    by_sample = (each for each in inputs if len(each) == len(inputs[0]))
    return [tuple(row.tobytes() for row in rows) for rows in zip(*by_sample, strict=True)]


def align(got: Batches, want: Batches) -> tuple[Samples, Samples] | None:
    matches = [match for name in _names(got, want) if (match := _sharded(got, want, name))]
    found, left = [rows for rows, _ in matches], any(padded_left for _, padded_left in matches)
    if not found:
        return None
    # With jagged inputs, the input that has the fewest rows has one for each sample.
    sizes = min(([list(map(len, side)) for side in rows] for rows in found), key=lambda each: sum(each[0]))
    fitting = [rows for rows in found if [list(map(len, side)) for side in rows] == sizes]
    orders = []
    for side in range(2):
        ids = list(zip(*([row for batch in rows[side] for row in batch] for rows in fitting), strict=True))
        counts = Counter(ids)
        orders.append(sorted((n for n, each in enumerate(ids) if counts[each] == 1), key=ids.__getitem__))
    if not orders[0] or len(orders[0]) != len(orders[1]):
        return None
    return Samples(sizes[0], np.array(orders[0]), left), Samples(sizes[1], np.array(orders[1]), left)


def _names(got: Batches, want: Batches) -> list[str]:
    return [name for name in want[0].inputs if all(name in each.inputs for each in (*got, *want))] if want else []


def _sharded(got: Batches, want: Batches, name: str) -> tuple[tuple[_Rows, _Rows], bool] | None:
    """The input's rows in both runs, if only their order and padding differ, and whether that is on the left."""
    arrays = [each.inputs[name] for each in (*got, *want)]
    if len({each.ndim for each in arrays}) > 1:
        return None
    for axis, padded_left in ((0, False), (0, True), (1, False), (1, True))[: 1 if arrays[0].ndim == 1 else None]:
        moved = [np.moveaxis(each, axis, 0) for each in arrays]
        widths = map(min, zip(*(each.shape[1:] for each in moved), strict=True))
        common = [slice(-width, None) if padded_left else slice(width) for width in widths]
        rows = [[row.tobytes() for row in each[:, *common]] for each in moved]
        ours, theirs = rows[: len(got)], rows[len(got) :]
        if Counter(row for batch in ours for row in batch) == Counter(row for batch in theirs for row in batch):
            return (ours, theirs), padded_left
    return None


def _is_varied(arrays: Sequence[Array]) -> bool:
    """A mask, a constant or a range of positions would match whatever the samples are."""
    values = np.concatenate([each.ravel() for each in arrays])
    positions = all((np.diff(each) == 1).all() and not each[..., 0].any() for each in arrays)
    return len(np.unique(values)) > 2 and not positions


def _is_replicated(got: Batches, want: Batches, name: str) -> bool:
    """Such as a whole graph, which every rank gets."""
    ours, theirs = ({(b.inputs[name].shape, b.inputs[name].tobytes()) for b in side} for side in (got, want))
    return ours == theirs and (len(ours) == 1 or len(got) > len(want))
