"""Follows the steps of one process of an extra run, and writes its trace.

A step begins at the first forward pass that records gradients, and ends with the optimizer steps that follow. A replay
overwrites the weights before each step, and the gradients and settings before each update. So no error carries over
from one step to the next, and the update is compared by itself.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rig import devices
from rig.hooks import frames
from rig.hooks.model_tensors import is_readable
from rig.patching import Function, Patches
from rig.replay.activations import Activations
from rig.replay.optimizer_steps import OptimizerSteps
from rig.replay.script import one_process, precision, state, switches
from rig.replay.script.draws import Draws
from rig.replay.script.feed import Feed, rank_and_size
from rig.replay.script.loaders import Loaders
from rig.replay.script.names import Names
from rig.replay.script.spec import TraceSpec
from rig.store.traces import Array, StepTrace, Trace, TraceFolder

_Settings = dict[str, float | tuple[float, ...]]
_MOST_SAVED_BYTES = 8 << 30  # of weights and gradients. A large model is recorded for fewer steps, but at least two


class Tracer:
    def __init__(self, patches: Patches, spec: TraceSpec) -> None:
        self._spec, self._folder = spec, TraceFolder(Path(spec.folder))
        self._source = None if spec.source is None else TraceFolder(Path(spec.source))
        self._trace = trace = Trace(torch=str(torch.__version__))
        self._feed = feed = Feed(spec, trace, self._source.load() if self._source else [])
        self._names, self._activations = Names(patches), Activations()
        self._saver = state.WeightSaver()
        self._step: StepTrace | None = None
        self._steps, self._updates, self._optimizer = spec.steps, 0, OptimizerSteps()
        self._scheduler_steps, self._in_scheduler, self._done = [0, 0], False, False
        self._own_settings: list[tuple[dict[str, Any], _Settings, _Settings]] = []  # and the recorded ones
        switches.install(patches, self._switched_off, keep_autocast=spec.stored)
        if spec.stored:
            precision.install(patches, trace.precisions, self._switched_off)
        if spec.one_process:
            one_process.install(patches)
        Loaders(patches, feed)
        Draws(patches, feed, lambda: self._names.has_optimizer, lambda: self._activations.depth)
        patches.wrap(nn.Module, "_call_impl", self._forward)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(LRScheduler, "step", self._schedule)
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils, name, self._clip)
        self._optimizer.install(patches, lambda: self._done, self._before_update, self._after_step)

    def _switched_off(self, what: str, rate: float | None = None) -> None:
        if rate is not None and not self._done and float(rate) not in (rates := self._trace.rates.setdefault(what, [])):
            rates.append(float(rate))
        if what not in self._trace.switched_off:
            self._trace.switched_off.append(what)

    def _forward(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._feed.paused or not self._names.has_optimizer:
            return original(module, *args, **kwargs)
        if not self._activations.depth:
            self._report_progress()
            if self._updates and len(self._trace.steps) >= self._steps:
                self._finish()
            elif torch.is_grad_enabled() and (self._step is None or self._updates) and not self._in_optimizer:
                self._begin()
        if self._step is None or not torch.is_grad_enabled():
            return original(module, *args, **kwargs)
        if isinstance(module, nn.DataParallel):
            self._trace.replicas = max(self._trace.replicas, len(module.device_ids))
        return self._activations.call(original, module, args, kwargs)

    def _begin(self) -> None:
        names, trace, number = self._names, self._trace, len(self._trace.steps)
        trace.rank, trace.ranks = rank_and_size()
        self._step = step = StepTrace(scheduler_steps=(self._scheduler_steps[0], self._scheduler_steps[1]))
        self._updates, self._scheduler_steps = 0, [0, 0]
        with self._feed.unrecorded():
            names.update()
            step.weights = self._sketch_weights()
            if self._spec.stored:
                trace.precisions |= precision.tf32(names.tensors.values())
                rest = self._named(each for name, each in names.tensors.items() if name not in step.weights)
                step.untrained = {name: state.finite_sketch(each) for name, each in rest.items()}
            else:
                switches.use_full_precision()
            trace.epsilons |= {name: torch.finfo(names.tensors[name].dtype).eps for name in step.weights}
            if self._source is not None:
                self._steps = min(self._steps, len(self._feed.source[0].steps))
                misfits = state.overwrite_weights(names.tensors, [*map(self._source.weights, range(number + 1))])
                step.doubts += [f"{name} has another shape in the replay" for name in misfits]
            else:
                size = sum(
                    2 * each.numel() * each.element_size() for each in map(names.tensors.__getitem__, step.weights)
                )
                self._steps = min(self._steps, max(2, _MOST_SAVED_BYTES // max(1, size)))
                if trace.rank == 0:
                    self._saver.save(names.tensors, self._folder.weights(number))
            if self._spec.perturbation:
                state.perturb(names.tensors, self._spec.perturbation, number)
        if not number:
            self._feed.random_states.clear()  # those of the set-up, whose results are overwritten

    def _backward(self, original: Function, roots: Any, *args: Any, **kwargs: Any) -> None:
        if self._feed.paused or self._step is None:
            original(roots, *args, **kwargs)
            return
        with self._feed.unrecorded():  # checkpointing calls modules again
            original(roots, *args, **kwargs)
        with devices.current.suspended():
            tensors = (each for each in (roots if isinstance(roots, Sequence) else [roots]) if isinstance(each, Tensor))
            loss = sum(float(each.detach().sum().real) for each in tensors)
        self._step.micro_batches.append(self._activations.take(loss))
        self._step.where = self._step.where or frames.caller()

    def _clip(self, original: Function, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self._step is not None and not self._feed.paused:
            for name, tensor in self._named(parameters).items():
                if tensor.grad is not None and name not in self._step.unclipped:
                    self._step.unclipped[name] = state.sketch(tensor.grad)
        return original(parameters, *args, **kwargs)

    def _schedule(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        owners = (frames.owner(frame.f_code.co_filename) for frame in frames.stack())
        self._scheduler_steps[next((each for each in owners if each in ("user", "library")), None) != "user"] += 1
        return original(*args, **kwargs)

    @property
    def _in_optimizer(self) -> bool:
        return bool(self._optimizer.depth) or self._optimizer.repeating

    def _before_update(self, optimizer: Optimizer) -> None:
        if (step := self._step) is None:
            return
        if self._optimizer.repeating:
            step.doubts.append("the optimizer computes the loss several times in a step")
            return
        if not self._updates:
            self._trace.steps.append(step)
            step.batches = self._feed.batches
            if len(self._trace.steps) == 1 and self._feed.needs_other_ratio(step):
                self._steps = 1
        number, update, self._updates = len(self._trace.steps) - 1, self._updates, self._updates + 1
        with self._feed.unrecorded():
            tensors = self._named(each for group in optimizer.param_groups for each in group["params"])
            for name, tensor in tensors.items():
                step.gradients.setdefault(name, None if tensor.grad is None else state.sketch(tensor.grad))
            for group in optimizer.param_groups:
                if first := next(iter(self._named(group["params"])), None):
                    step.settings[first] = _settings(group)
                    if self._source is not None:
                        recorded = self._feed.source[0].steps[number].settings.get(first, {})
                        _overwrite_settings(group, recorded)
                        self._own_settings.append((group, step.settings[first], recorded))
            if self._source is not None:
                state.overwrite_gradients(tensors, self._source.gradients(number, update))
            elif self._trace.rank == 0:
                state.save({name: each.grad for name, each in tensors.items()}, self._folder.gradients(number, update))

    def _after_step(self) -> None:
        if self._step is None or not self._updates:
            return
        while self._own_settings:  # the script's schedule goes on from its own values
            group, own, recorded = self._own_settings.pop()
            _overwrite_settings(
                group,
                {key: own[key] for key, now in _settings(group).items() if now == recorded.get(key) and key in own},
            )
        feed = self._feed
        feed.check_random_states()
        self._step.doubts += feed.doubts
        self._step.random_states += feed.random_states
        feed.doubts, feed.random_states = [], []
        # The script may end at any time. The weights after an earlier step are read when the next one begins.
        self._trace.last_weights = self._sketch_weights() if len(self._trace.steps) >= self._steps else {}
        self._folder.save(self._trace)

    def _finish(self) -> None:
        """The script goes on until the supervisor ends it, since its peers may still need it in a collective."""
        self._done = self._feed.paused = True
        self._step = None
        self._folder.save(self._trace)
        self._folder.done(self._trace.rank).write_text(str(self._trace.ranks))

    def _named(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        return {name: each for each in tensors if (name := self._names.of(each)) and is_readable(each)}

    def _sketch_weights(self) -> dict[str, Array]:
        tensors = self._named(map(self._names.tensors.__getitem__, self._names.trained))
        return {name: state.sketch(each) for name, each in tensors.items() if each.requires_grad}

    def _report_progress(self) -> None:
        descriptor = os.open(self._folder.progress, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(descriptor, b".")
        os.close(descriptor)


def _settings(group: dict[str, Any]) -> _Settings:
    found: _Settings = {}
    for key, value in group.items():
        if isinstance(value, float) or (key == "lr" and isinstance(value, int | Tensor)):
            found[key] = float(value)
        elif isinstance(value, tuple) and all(isinstance(each, float) for each in value):
            found[key] = value
    return found


def _overwrite_settings(group: dict[str, Any], settings: _Settings) -> None:
    for key, value in settings.items():
        if isinstance(group.get(key), Tensor):
            group[key].fill_(value)
        elif key in group:
            group[key] = value
