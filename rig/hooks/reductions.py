"""Sketches each gradient before and after the ranks combine it."""

from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rig.hooks.clipping import before_clipping
from rig.hooks.ddp import DDPHooks
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.patching import Patches
from rig.sparse.layouts import is_sparse, parts
from rig.sparse.sketches import PROJECTIONS
from rig.store.events import Reduced, Reduction, Sketch

_NOTHING: Sketch = [0.0] * (PROJECTIONS + 1)


class ReductionHooks:
    def __init__(self, recorder: Recorder, models: Models, ddp: DDPHooks) -> None:
        self._recorder, self._models, self._ddp = recorder, models, ddp
        self._handles: list[RemovableHandle] = []
        self._local: dict[str, tuple[Sketch, int]] = {}  # with the most repeats of a row
        self._reached: set[str] = set()
        self._followed: set[str] = set()  # their DDP was seen to reduce since their last update

    def install(self, patches: Patches) -> None:
        before_clipping(patches, self._clip)

    def _clip(self, limit: object) -> None:
        """Clipping follows a reduction by hand, and would be taken for a part of it."""
        if self._local:
            with self._recorder.observing("gradients before clipping", "reduction"):
                self._journal_by_hand(self._models.trainables())

    def before_backward(self, trainables: dict[str, Tensor]) -> None:
        """Hooks are added for this pass alone, so they come after the user's, and unfrozen parameters get one too."""
        self._reached.clear()
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        armed = {name: wrapper for wrapper in self._ddp.wrappers() if wrapper.armed for name in wrapper.parameters}
        for name, parameter in trainables.items():
            if name in armed:
                if name in armed[name].awaited:
                    self._local.pop(name, None)
                if armed[name].allows_unused and self._wanted():  # DDP then sends what earlier passes have left
                    self._sketch_local(name, parameter)
            elif self._models.history[name].synced or parameter._post_accumulate_grad_hooks:
                continue  # a hook of the user's may be reducing it in place, on another thread
            if is_readable(parameter):
                self._handles.append(parameter.register_post_accumulate_grad_hook(partial(self._accumulated, name)))

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def after_backward(self, trainables: dict[str, Tensor]) -> None:
        for wrapper in self._ddp.wrappers():
            if not wrapper.armed or self._reached.isdisjoint(wrapper.parameters):
                continue
            wrapper.awaited -= self._reached
            if wrapper.awaited and not wrapper.allows_unused:
                continue
            wrapper.armed, wrapper.reductions = False, wrapper.reductions + 1
            self._followed.update(wrapper.parameters)
            if why := "ranks inside Join stand in" if self._recorder.joining else wrapper.unchecked:
                self._recorder.unchecked("reduction", "some of DDP's gradients", why)
            elif gradients := self._pair({name: trainables.get(name) for name in wrapper.parameters}):
                by = "a communication hook" if wrapper.hooked else "DDP"
                self._recorder.emit(Reduced(by=by, index=wrapper.reductions, gradients=gradients))  # type: ignore[arg-type]

    def unfinished(self) -> list[str]:
        """The parameters for which a reduction that has begun is still waiting."""
        begun = [each for each in self._ddp.wrappers() if each.armed and len(each.awaited) < len(each.parameters)]
        return [name for wrapper in begun for name in wrapper.parameters if name in wrapper.awaited]

    def before_update(self, parameters: dict[str, Tensor]) -> None:
        self._journal_by_hand(parameters)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        for name, parameter in parameters.items():
            if self._models.history[name].synced and (gradient := parameter.grad) is not None:
                if name not in self._followed:
                    why = "no backward pass was seen to reduce them"
                    self._recorder.unchecked("reduction", "DDP's gradients at some updates", why)
                elif not can_sketch(gradient):
                    self._recorder.unchecked("reduction", name, "the rig cannot add up gradients of its layout")
        self._followed.difference_update(parameters)

    def _journal_by_hand(self, parameters: dict[str, Tensor]) -> None:
        """Without DDP, whatever reduces the gradients has done so by now."""
        outside = {name: each for name, each in parameters.items() if not self._models.history[name].synced}
        if gradients := self._pair(outside):
            self._recorder.emit(Reduced(by="hand", index=self._recorder.step, gradients=gradients))

    def _wanted(self) -> bool:
        return self._recorder.sampled and not self._recorder.joining

    def _accumulated(self, name: str, parameter: Tensor) -> None:
        self._reached.add(name)
        if self._wanted():
            with self._recorder.observing("local gradients", "reduction"):
                self._sketch_local(name, parameter)

    def _sketch_local(self, name: str, parameter: Tensor) -> None:
        meter, gradient = self._recorder.meter, parameter.grad
        if gradient is None:
            self._local[name] = (_NOTHING, 1)
        elif can_sketch(gradient):
            repeats = meter.most_repeats(gradient) if gradient.is_sparse and not gradient.is_coalesced() else 1
            self._local[name] = (meter.sketch(gradient), repeats)

    def _pair(self, parameters: "dict[str, Tensor | None] | dict[str, Tensor]") -> list[Reduction]:
        pairs = []
        for name, parameter in parameters.items():
            local = self._local.pop(name, None)
            if local and parameter is not None and (gradient := parameter.grad) is not None and can_sketch(gradient):
                pairs.append(
                    Reduction(
                        name=name,
                        local=local[0],
                        reduced=self._recorder.meter.sketch(gradient),
                        dtype=dtype_name(gradient),
                        size=parts(gradient)[-1].numel(),
                        repeats=local[1],
                    )
                )
        return pairs


def can_sketch(tensor: Tensor) -> bool:
    return is_readable(tensor) and (not is_sparse(tensor) or (tensor.is_sparse and tensor.sparse_dim() == 1))
