"""Sketches each gradient before and after the ranks combine it."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rig.hooks.adapters.adapter import Adapter, Reducer
from rig.hooks.meter import Read, is_only_rank
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.sparse.layouts import is_sparse, parts
from rig.sparse.sketches import PROJECTIONS
from rig.store.events import Reduced, ReducedBy, Reduction, Sketch

_NOTHING: Sketch = [0.0] * (PROJECTIONS + 1)


class ReductionHooks:
    def __init__(self, recorder: Recorder, models: Models, adapters: Sequence[Adapter]) -> None:
        self._recorder, self._models, self._adapters = recorder, models, adapters
        self._handles: list[RemovableHandle] = []
        self._local: dict[str, tuple[Sketch, int]] = {}  # with the most repeats of a row
        self._reached: set[str] = set()
        self._followed: set[str] = set()  # their DDP was seen to reduce since their last update

    def before_clipping(self) -> None:
        """Clipping comes after a manual reduction, and must not be measured as a part of it."""
        if self._local:
            with self._recorder.observing("gradients before clipping", "reduction"):
                self._journal_manual(self._models.trainables())

    def before_backward(self, trainables: dict[str, Tensor]) -> None:
        """Hooks are added for this pass alone, so they come after the user's, and unfrozen parameters get one too."""
        self._reached.clear()
        if is_only_rank():
            return
        armed = {name: reducer for reducer in self._reducers() if reducer.armed for name in reducer.parameters}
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
        for reducer in self._reducers():
            if not reducer.armed or self._reached.isdisjoint(reducer.parameters):
                continue
            reducer.awaited -= self._reached
            if reducer.awaited and not reducer.allows_unused:
                continue
            reducer.armed, reducer.reductions = False, reducer.reductions + 1
            self._followed.update(reducer.parameters)
            if why := "inside Join, ranks without data send zeros" if self._recorder.joining else reducer.unchecked:
                self._recorder.unchecked("reduction", "some of DDP's gradients", why)
            else:
                parameters = {name: trainables.get(name) for name in reducer.parameters}
                self._journal("a communication hook" if reducer.hooked else "DDP", reducer.reductions, parameters)

    def unfinished(self) -> list[str]:
        """The parameters for which a reduction that has begun is still waiting."""
        begun = [each for each in self._reducers() if each.armed and len(each.awaited) < len(each.parameters)]
        return [name for reducer in begun for name in reducer.parameters if name in reducer.awaited]

    def before_update(self, parameters: dict[str, Tensor]) -> None:
        for adapter in self._adapters:
            adapter.before_update()
        self._journal_manual(parameters)
        if is_only_rank():
            return
        for name, parameter in parameters.items():
            if self._models.history[name].synced and (gradient := parameter.grad) is not None:
                if name not in self._followed:
                    why = "no backward pass was seen to reduce them"
                    self._recorder.unchecked("reduction", "DDP's gradients at some updates", why)
                elif not _can_sketch(gradient):
                    self._recorder.unchecked("reduction", name, "the rig cannot add up gradients of its layout")
        self._followed.difference_update(parameters)

    def _journal_manual(self, parameters: dict[str, Tensor]) -> None:
        """Without DDP, whatever reduces the gradients has done so by now."""
        if self._local:
            outside = {name: each for name, each in parameters.items() if not self._models.history[name].synced}
            self._journal("hand", self._recorder.step, outside)

    def _reducers(self) -> list[Reducer]:
        return [reducer for adapter in self._adapters for reducer in adapter.reducers()]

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
        elif _can_sketch(gradient):
            repeats = meter.most_repeats(gradient) if gradient.is_sparse and not gradient.is_coalesced() else 1
            self._local[name] = (meter.measure_one("sketch", gradient), repeats)

    def _journal(self, by: ReducedBy, index: int, parameters: Mapping[str, Tensor | None]) -> None:
        event, reads = Reduced(by=by, index=index, gradients=[]), []
        for name, parameter in parameters.items():
            local = self._local.pop(name, None)
            if local and parameter is not None and (gradient := parameter.grad) is not None and _can_sketch(gradient):
                dtype, size = dtype_name(gradient), parts(gradient)[-1].numel()
                record = Reduction(name=name, local=local[0], reduced=[], dtype=dtype, size=size, repeats=local[1])
                event.gradients.append(record)
                reads.append(Read("sketch", [gradient], record, "reduced"))
        if reads:
            self._recorder.emit(self._recorder.meter.fill(event, reads))


def _can_sketch(tensor: Tensor) -> bool:
    return is_readable(tensor) and (not is_sparse(tensor) or (tensor.is_sparse and tensor.sparse_dim() == 1))
