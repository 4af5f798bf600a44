"""Records a table whose padding row is not zero, if the loss depends on the lookups of that row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.store.events import PaddingUsed

_WHAT = "padding rows"
_STEPS = 2


class PaddingHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models

    def before_lookup(self, table: nn.Module) -> None:
        """EmbeddingBag leaves its padding out by itself."""
        if self._recorder.step < _STEPS and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            handle: list[RemovableHandle] = []
            handle.append(
                table.register_forward_hook(partial(self._after_lookup, handle), prepend=True, always_call=True)
            )

    def _after_lookup(self, handle: list[RemovableHandle], table: Any, inputs: tuple[Any, ...], output: Any) -> None:
        handle.pop().remove()
        with self._recorder.observing(_WHAT, "step"):
            ids, weight = inputs[0] if inputs else None, table.weight
            if ids is None or not all(isinstance(each, Tensor) and is_readable(each) for each in (ids, output, weight)):
                return
            name = next((name for name, each in self._models.parameters().items() if each is weight), None)
            if name and output.requires_grad and output.shape[:-1] == ids.shape and len(weight) > table.padding_idx:
                padded = (ids == table.padding_idx) & weight[table.padding_idx].ne(0).any()
                output.register_hook(partial(self._journal, PaddingUsed(name=name, row=table.padding_idx), padded))

    def _journal(self, event: PaddingUsed, padded: Tensor, gradient: Tensor | None) -> None:
        with self._recorder.observing(_WHAT, "step"):
            if gradient is not None and is_readable(gradient) and gradient.layout is torch.strided:
                used = self._recorder.meter.read((gradient.ne(0).any(-1) & padded).any())
                self._recorder.emit(self._recorder.meter.derive(lambda used: event if used else None, used))
