"""Reads the gradients that pass between the stages of a pipeline that is written by hand."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from rig.hooks.collectives import Call, Node
from rig.hooks.model_tensors import is_readable
from rig.hooks.nodes import from_roots
from rig.hooks.recorder import Recorder
from rig.store.events import Relayed

_WHAT = "the gradients between stages"
_STEPS = 64
_KEY = "rig.relayed"  # of a node's metadata
_SCALINGS = ("MulBackward", "DivBackward")


class RelayedHooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._has_peers = recorder, False

    def note(self, call: Call) -> None:
        self._has_peers |= call.kind in ("send", "receive") and call.node is None

    def before_backward(self, roots: Sequence[object]) -> None:
        if not self._has_peers or self._recorder.step >= _STEPS or not self._recorder.sampled:
            return
        with self._recorder.observing(_WHAT, "step"):
            tensors = [each for each in roots if isinstance(each, Tensor) and each.grad_fn is not None]
            for each in tensors:
                # `(output * factor).backward(gradient)` does not begin with the gradient that it is given.
                if each.numel() > 1 and not type(each.grad_fn).__name__.startswith(_SCALINGS):
                    self._follow(each.grad_fn, "output", each.output_nr)
            for node in from_roots(each.grad_fn for each in tensors):
                if hasattr(node, "variable") and not isinstance(node.variable, nn.Parameter):
                    self._follow(node, "input", 0)

    def _follow(self, node: Node, of: Literal["input", "output"], index: int) -> None:
        if (_KEY, index) not in node.metadata:  # the node of a buffer may outlast a step
            node.metadata[_KEY, index] = True
            node.register_prehook(partial(self._read, of, index))

    def _read(self, of: Literal["input", "output"], index: int, gradients: Sequence[Tensor | None]) -> None:
        with self._recorder.observing(_WHAT, "step"):
            gradient = gradients[index]
            if gradient is not None and is_readable(gradient) and gradient.layout is torch.strided:
                rows = torch.atleast_2d(gradient).flatten(0, -2)
                self._recorder.emit(Relayed(of=of, sketch=self._recorder.meter.sketch(rows)))
