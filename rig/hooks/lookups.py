"""Reads the first lookups of each table: which rows its columns of ids use, and what those rows hold."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rig.hooks.collectives import Node
from rig.hooks.model_tensors import TABLES, has_dense_values
from rig.hooks.models import Models
from rig.hooks.nodes import from_roots
from rig.hooks.outputs import after_call
from rig.hooks.readings import spread
from rig.hooks.recorder import Recorder
from rig.store.events import LookedUp, PaddingUsed

_WHAT = "the first lookups"
_STEPS = 4
_FEWEST_IDS = 4
_FEWEST_FIELDS, _MOST_FIELDS = 3, 256


class _Lookup(NamedTuple):
    name: str
    row: int  # for padding
    ids: Tensor
    nonzero: Tensor  # whether that row is


class FirstLookups:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._matrices: dict[tuple[int, int, int], int] = {}  # a number for each that this step has sliced ids from
        recorder.on_step.append(self._matrices.clear)

    def before_lookup(self, table: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self._recorder.step >= _STEPS:
            return
        with self._recorder.observing(_WHAT, "step"):
            ids, weight = inputs[0] if inputs else None, table._parameters.get("weight")
            if not isinstance(ids, Tensor) or weight is None or not all(map(has_dense_values, (ids, weight))):
                return
            if (name := next((n for n, each in self._models.parameters().items() if each is weight), None)) is None:
                return
            meter = self._recorder.meter
            event = LookedUp(
                name=name, zero=meter.derive(lambda nonzero: not nonzero, meter.read(spread(weight, 4096).any()))
            )
            if (
                ids.dim() == 2
                and len(ids) > 1
                and _FEWEST_FIELDS <= ids.shape[1] <= _MOST_FIELDS
                and not ids.is_floating_point()
            ):
                event.lowest, event.highest = meter.read(ids.amin(0)), meter.read(ids.amax(0))
            if not ids.is_floating_point() and ids.numel() >= _FEWEST_IDS:
                event.residue = meter.derive(_residue, meter.read(torch.stack([*(ids % 4).aminmax(), *ids.aminmax()])))
            if ids.dim() == 2 and len(ids) > 1 and ids.stride(1) == 1 and (width := ids.stride(0)) > ids.shape[1] > 1:
                top, left = divmod(int(ids.storage_offset()), width)
                key = ids.untyped_storage().data_ptr(), width, top
                event.columns = self._matrices.setdefault(key, len(self._matrices)), left, left + ids.shape[1]
            self._recorder.emit(event)
            # EmbeddingBag leaves its padding out by itself.
            if isinstance(table, nn.Embedding) and (row := table.padding_idx) is not None and row < len(weight):
                after_call(table, partial(self._after_lookup, _Lookup(name, row, ids.clone(), weight[row].ne(0).any())))

    def before_backward(self, roots: Sequence[object]) -> None:
        """A lookup through `F.embedding` calls no module, so only the graph shows its padding row."""
        if self._recorder.step >= _STEPS or not self._recorder.sampled:
            return
        with self._recorder.observing(_WHAT, "step"):
            tables = {name for name, module in self._models.owners() if isinstance(module, TABLES)}
            names = {id(each): name for name, each in self._models.trainables().items() if name not in tables}
            for node in from_roots(each.grad_fn for each in roots if isinstance(each, Tensor) and each.grad_fn):
                if type(node).__name__ == "EmbeddingBackward0" and (lookup := _lookup_of(node, names)):
                    node.register_prehook(partial(self._before_node, lookup))

    def _before_node(self, lookup: _Lookup, gradients: Sequence[Tensor | None]) -> None:
        self._journal(lookup, gradients[0])

    def _after_lookup(self, lookup: _Lookup, output: object) -> None:
        with self._recorder.observing(_WHAT, "step"):
            if isinstance(output, Tensor) and output.requires_grad and output.shape[:-1] == lookup.ids.shape:
                output.register_hook(partial(self._journal, lookup))

    def _journal(self, lookup: _Lookup, gradient: Tensor | None) -> None:
        with self._recorder.observing(_WHAT, "step"):
            if gradient is not None and has_dense_values(gradient):
                meter, ids, used = self._recorder.meter, lookup.ids, gradient.ne(0).any(-1)
                masked = ids.masked_fill(used, -1).max()
                is_padding = ((ids == masked) != used).all() & (masked != lookup.row) & ((~used).sum() > 1)
                flags = meter.read(torch.stack([(used & (ids == lookup.row)).any(), lookup.nonzero, is_padding]))
                self._recorder.emit(meter.derive(partial(_event, lookup.name, lookup.row), flags, meter.read(masked)))


def _lookup_of(node: Node, names: dict[int, str]) -> _Lookup | None:
    """If it has a padding row, and its table is a parameter or one of a stack of them."""
    source, index = node.next_functions[0]
    part = None
    if type(source).__name__ in ("SelectBackward0", "UnbindBackward0"):
        part = _signed(source._saved_dim), _signed(getattr(source, "_saved_index", index))
        source = source.next_functions[0][0]
    weight, row = getattr(source, "variable", None), _signed(node._saved_padding_idx)
    if weight is None or id(weight) not in names or row < 0 or not has_dense_values(weight):
        return None
    if node._raw_saved_indices.unpack_hook is not None:  # reading the ids would run the script's hook
        return None
    try:
        ids = node._saved_indices
    except RuntimeError:  # they were freed or overwritten, which the backward pass will report
        return None
    table = weight.select(*part) if part else weight
    return _Lookup(names[id(weight)], row, ids, table[row].ne(0).any()) if ids.numel() else None


def _signed(number: int) -> int:
    """autograd returns its saved integers as unsigned."""
    return number - 2**64 if number >= 2**63 else number


def _residue(extremes: list[int]) -> int | None:
    least, greatest, lowest, highest = extremes
    return least if least == greatest and highest - lowest > 8 else None


def _event(name: str, row: int, flags: list[bool], masked: int) -> PaddingUsed | None:
    used, nonzero, is_padding = flags
    return (
        PaddingUsed(name=name, row=row, masked=masked if is_padding else None)
        if used and (nonzero or is_padding)
        else None
    )
