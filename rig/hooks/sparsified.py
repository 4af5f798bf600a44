"""Records what is lost when a script replaces a dense gradient with a sparse one."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from rig.hooks import frames
from rig.hooks.model_tensors import has_dense_values
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.patching import Patches
from rig.store.events import Sparsified

_WHAT = "gradients that the script makes sparse"
_STEPS = 4


class SparsifiedHooks:
    """It reads the first steps, and those in which a parameter is replaced, since that can renumber its rows."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._replaced = False  # since the last update
        self._candidates: dict[str, tuple[weakref.ref[Tensor], Sparsified | None]] = {}

    def install(self, patches: Patches) -> None:
        patches.callback(register_module_parameter_registration_hook(self._parameter_set).remove)

    def _parameter_set(self, *_: Any) -> None:
        self._replaced = True

    def built(self, tensor: Tensor) -> None:
        """The dense gradient is still there, and the new tensor may be about to take its place."""
        if (self._recorder.step >= _STEPS and not self._replaced) or not tensor.is_sparse or tensor.sparse_dim() != 1:
            return
        with self._recorder.observing(_WHAT, "gradient"):
            for name, parameter in self._models.trainables().items():
                dense = parameter.grad if self._models.history[name].shard is None else None
                if (
                    dense is not None
                    and has_dense_values(dense)
                    and (dense.shape, dense.device) == (tensor.shape, tensor.device)
                ):
                    self._candidates[name] = weakref.ref(tensor), self._compare(name, dense, tensor)

    def at_update(self, *_: Any) -> None:
        candidates, self._candidates, self._replaced = self._candidates, {}, False
        for name, (reference, event) in candidates.items():
            with self._recorder.observing(_WHAT, "gradient"):
                parameter = self._models.parameter(name)
                if parameter is not None and parameter.grad is not None and parameter.grad is reference():
                    self._recorder.emit(event)

    def _compare(self, name: str, dense: Tensor, sparse: Tensor) -> Sparsified | None:
        graded = torch.linalg.vector_norm(dense.reshape(len(dense), -1), torch.inf, 1) != 0
        rows, values = sparse._indices()[0].clamp(0, len(dense) - 1), sparse._values()  # it may be invalid
        left_out = graded.index_fill(0, rows, False).sum()
        empty = len(values) - values.ne(0).unsqueeze(-1).flatten(1).any(1).sum()
        counts = self._recorder.meter.read(torch.stack([graded.sum(), left_out, empty]))
        return self._recorder.meter.derive(partial(_event, name, frames.caller()), counts)


def _event(name: str, where: str | None, counts: list[int]) -> Sparsified | None:
    rows, left_out, empty = counts
    return Sparsified(name=name, rows=rows, left_out=left_out, empty=empty, where=where) if left_out else None
