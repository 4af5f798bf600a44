"""Reads the first lookups of each table: which rows its columns of ids use, and what those rows hold."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rig.hooks.model_tensors import has_dense_values
from rig.hooks.models import Models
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
            self._recorder.emit(event)
            # EmbeddingBag leaves its padding out by itself.
            if isinstance(table, nn.Embedding) and (row := table.padding_idx) is not None and row < len(weight):
                handle: list[RemovableHandle] = []
                hook = partial(self._after_lookup, handle, _Lookup(name, row, ids.clone(), weight[row].ne(0).any()))
                handle.append(table.register_forward_hook(hook, prepend=True, always_call=True))

    def _after_lookup(self, handle: list[RemovableHandle], lookup: _Lookup, *call: Any) -> None:
        handle.pop().remove()
        with self._recorder.observing(_WHAT, "step"):
            output = call[-1]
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
