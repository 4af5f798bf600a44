"""Sketches each gradient before and after the ranks combine it."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.hooks import frames, light
from rig.hooks.adapters.adapter import Adapter, Reducer, by_method
from rig.hooks.meter import is_only_rank
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.models import History, Models
from rig.hooks.recorder import Recorder
from rig.sparse.reads import Read
from rig.sparse.sketches import NOTHING
from rig.store.events import Aliased, Reduced, ReducedBy, Reduction, Rescaled, Sketch


class _Local(Struct, gc=False):
    """A gradient before the ranks combine it. The reading afterwards covers the same share."""

    sketch: Sketch
    share: int | None
    ids: Tensor | None = None  # of its rows, if they may repeat
    part: str = ""


class ReductionHooks:
    def __init__(self, recorder: Recorder, models: Models, adapters: Sequence[Adapter]) -> None:
        self._recorder, self._models, self._adapters = recorder, models, by_method(adapters)
        self._hooked: list[tuple[dict[Any, Any], object]] = []  # each parameter's dict of hooks, and a key in it
        self._local: dict[str, _Local] = {}
        self._reached: set[str] = set()
        self._divided: set[str] = set()  # in place, by DDP, during this pass
        self._copied: set[str] = set()  # by DDP, so they stay in `.grad` until the end of the pass
        # Those of them that have arrived, and are sketched together: each parameter, and its gradient's `_identity`.
        self._waiting: dict[str, tuple[Tensor, object]] = {}
        self._task = -1  # the latest of autograd's graph tasks at whose end that will happen
        self._followed: set[str] = set()  # their DDP was seen to reduce since their last update

    def before_clipping(self) -> None:
        """Clipping comes after a manual reduction, and must not be measured as a part of it."""
        if self._local:
            with self._recorder.observing("gradients before clipping", "reduction"):
                self._journal_manual(self._models.trainables())

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        for adapter in self._adapters["before_zero_grad"]:
            adapter.before_zero_grad(owner)

    def before_backward(self, trainables: dict[str, Tensor]) -> None:
        """Hooks are added for this pass alone, so they come after the user's, and unfrozen parameters get one too."""
        self._reached.clear()
        for adapter in self._adapters["before_backward"]:
            adapter.before_backward()
        if is_only_rank():
            return
        armed = {name: reducer for reducer in self._reducers() if reducer.armed for name in reducer.parameters}
        self._divided = {name for name, reducer in armed.items() if not reducer.hooked}
        self._copied = {name for name, reducer in armed.items() if reducer.copies}
        for name, parameter in trainables.items():
            history = self._models.history[name]
            if (reducer := armed.get(name)) is not None:
                if name in reducer.awaited:
                    self._local.pop(name, None)
                if reducer.allows_unused and self._wanted():  # DDP then sends what earlier passes have left
                    self._sketch_local({name: parameter})
            elif history.synced or parameter._post_accumulate_grad_hooks:
                continue  # a hook of the user's may be reducing it in place, on another thread
            if is_readable(history.local(parameter)):
                self._hook(name, parameter)

    def _hook(self, name: str, parameter: Tensor) -> None:
        """torch makes the dict at a parameter's first hook. To add to it directly is ten times as quick."""
        hook = partial(self._accumulated, name)
        if parameter._post_accumulate_grad_hooks is None:
            parameter.register_post_accumulate_grad_hook(hook).remove()
        hooks: Any = parameter._post_accumulate_grad_hooks
        hooks[hook] = hook
        self._hooked.append((hooks, hook))

    def enter_graph(self, roots: Sequence[object]) -> None:
        for adapter in self._adapters["enter_graph"]:
            adapter.enter_graph(roots)

    def leave_graph(self, completed: bool) -> None:
        for adapter in self._adapters["leave_graph"]:
            adapter.leave_graph(completed)

    def detach(self) -> None:
        for hooks, key in self._hooked:
            hooks.pop(key, None)
        self._hooked, self._waiting = [], {}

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
        for adapter in self._adapters["before_update"]:
            adapter.before_update()
        self._journal_manual(parameters)
        if is_only_rank():
            return
        self._journal_rescaled(parameters)
        for name, parameter in parameters.items():
            history = self._models.history[name]
            if history.synced and history.shard is None and (gradient := parameter.grad) is not None:
                if name not in self._followed:
                    why = "no backward pass was seen to reduce them"
                    self._recorder.unchecked("reduction", "DDP's gradients at some updates", why)
                elif not _can_sketch(gradient):
                    self._recorder.unchecked("reduction", name, "the rig cannot add up gradients of its layout")
        self._followed.difference_update(parameters)

    def read_again(self, names: list[str]) -> None:
        """These are now as the script gets them from backward."""
        trainables = self._models.trainables()
        for name in (name for name in names if name in trainables and trainables[name].grad is not None):
            history, parameter = self._models.history[name], trainables[name]
            history.note_gradient(self._recorder.step)
            if is_only_rank() or not self._wanted():
                continue
            share = light.share_of(self._recorder, history, parameter.shape)
            if (found := _read(history, parameter, share)) is None:
                continue
            if history.synced or parameter._post_accumulate_grad_hooks:
                history.reduced = self._recorder.meter.measure_read(found[0]), share
            else:
                self._sketch_local({name: parameter})
                history.reduced = self._local[name].sketch, share

    def _journal_manual(self, parameters: dict[str, Tensor]) -> None:
        """Without DDP, whatever reduces the gradients has done so by now."""
        if self._local:
            outside = {name: each for name, each in parameters.items() if not self._models.history[name].synced}
            self._journal("hand", self._recorder.step, outside)

    def _journal_rescaled(self, parameters: dict[str, Tensor]) -> None:
        event, reads = Rescaled(gradients=[]), []
        for name, parameter in parameters.items():
            history = self._models.history[name]
            before, history.reduced = history.reduced, None
            if before is not None and (found := _read(history, parameter, before[1])) is not None:
                event.gradients.append(_record(name, _Local(*before, part=found[1]), *found))
                reads.append(found[0])
        if reads:
            event.where = frames.caller()
            self._recorder.emit(self._recorder.meter.fill(event, reads))

    def _reducers(self) -> list[Reducer]:
        return [reducer for adapter in self._adapters["reducers"] for reducer in adapter.reducers()]

    def _wanted(self) -> bool:
        return self._recorder.sampled and not self._recorder.joining

    def _accumulated(self, name: str, parameter: Tensor) -> None:
        self._reached.add(name)
        if not self._wanted():
            return
        gradient = parameter.grad
        if (
            self._copied
            and self._await_end()
            and name in self._copied
            and gradient is not None
            and not gradient.is_sparse
        ):
            self._waiting[name] = parameter, _identity(gradient)
            return
        with self._recorder.observing("local gradients", "reduction"):
            self._sketch_local({name: parameter})
            if name in self._divided and _is_aliased(gradient):
                self._recorder.emit(Aliased(name=name))

    def _await_end(self) -> bool:
        """Callbacks run in order, and DDP queues its own after the hook of its last parameter.

        That may be in the inner task of a reentrant checkpoint, so every task with such a hook gets a callback.
        """
        if torch.compiler.is_compiling() or (task := torch._C._current_graph_task_id()) < 0:
            return False
        if task != self._task:
            self._task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._sketch_waiting)
        return True

    def _sketch_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if waiting:
            with self._recorder.observing("local gradients", "reduction"):
                unchanged = {name: each for name, (each, then) in waiting.items() if _identity(each.grad) == then}
                for name in sorted(waiting.keys() - unchanged.keys()):
                    why = "its gradient was changed during backward after DDP had copied it, and DDP discards that"
                    self._recorder.unchecked("reduction", name, why)
                self._sketch_local(unchanged)

    def _sketch_local(self, parameters: dict[str, Tensor]) -> None:
        recorder, meter, readable = self._recorder, self._recorder.meter, []
        for name, parameter in parameters.items():
            history = self._models.history[name]
            share = light.share_of(recorder, history, parameter.shape) if recorder.light else None
            if (found := _read(history, parameter, share)) is not None:
                readable.append((name, history, *found))
            elif parameter.grad is None:
                self._local[name] = _Local(NOTHING, share)
        sketches = meter.measure([read for _, _, read, _ in readable])
        for index, (name, history, read, part) in enumerate(readable):
            sketch, [gradient] = meter.item(sketches, index), read.tensors
            ids = gradient._indices()[0] if gradient.is_sparse and not gradient.is_coalesced() else None
            self._local[name] = _Local(sketch, read.share, ids, part)
            history.reduced = (sketch, read.share) if history.shard or history.by_hand else None

    def _journal(self, by: ReducedBy, index: int, parameters: Mapping[str, Tensor | None]) -> None:
        event, reads, histories = Reduced(by=by, index=index, gradients=[]), [], self._models.history
        meter, repeated = self._recorder.meter, list[tuple[Reduction, Tensor]]()
        for name, parameter in parameters.items():
            local = self._local.pop(name, None)
            if local and parameter is not None and (found := _read(histories[name], parameter, local.share)):
                event.gradients.append(record := _record(name, local, *found))
                reads.append(found[0])
                if local.ids is not None:
                    repeated.append((record, local.ids))
        counts = meter.most_repeats([ids for _, ids in repeated]) if repeated else []
        for place, (record, _) in enumerate(repeated):
            record.repeats = meter.item(counts, place)
        if reads:
            self._recorder.emit(meter.fill(event, reads))


def _read(history: History, parameter: Tensor, share: int | None) -> tuple[Read, str] | None:
    """For the sketch of the rank's gradient, with the part of the whole gradient that this covers."""
    if (gradient := parameter.grad) is None:
        return None
    if (shard := history.shard) is None:
        return (Read("sketch", (gradient,), share=share), "") if _can_sketch(gradient) else None
    if not _can_sketch(values := shard.local(gradient)):
        return None
    box, key = (part.box, part.key) if (part := shard.part(gradient)) else (shard.box, shard.box.key)
    return Read("sketch", (values,), box=box, share=share), key


def _record(name: str, local: _Local, read: Read, part: str) -> Reduction:
    """`read` will fill in the reduced gradient."""
    [gradient] = read.tensors
    record = Reduction(
        name=name,
        local=local.sketch,
        reduced=[],
        dtype=dtype_name(gradient),
        size=(gradient._values() if gradient.is_sparse else gradient).numel(),
        local_part=local.part,
        reduced_part=part,
        share=local.share,
    )
    read.record, read.field = record, "reduced"
    return record


def _identity(gradient: Tensor | None) -> object:
    return None if gradient is None else (id(gradient), gradient._version)


def _is_aliased(gradient: Tensor | None) -> bool:
    """A lookup passes its output's gradient on as the values, and a sum gives all its terms that same tensor."""
    if gradient is None or not gradient.is_sparse or not is_readable(gradient):
        return False
    values = gradient._values()
    whole = values.nbytes == values.untyped_storage().nbytes() > 0
    del values
    return whole and _holders(gradient) > _fewest_holders() + 1  # autograd keeps the incoming one for DDP's hook


@cache
def _fewest_holders() -> int:
    return _holders(torch.empty((1,), layout=torch.sparse_coo, device="cpu"))


def _holders(gradient: Tensor) -> int:
    values = gradient._values()
    storage = values.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata))


def _can_sketch(tensor: Tensor) -> bool:
    return is_readable(tensor) and (tensor.layout is torch.strided or (tensor.is_sparse and tensor.sparse_dim() == 1))
