"""Follows the steps of one process of an extra run, and writes its trace.

A step begins at the first forward pass that records gradients, and ends with the optimizer steps that follow. A replay
overwrites the weights before each step, and the gradients and settings before each update. So no error carries over
from one step to the next, and the update is compared by itself.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rig import devices
from rig.hooks import frames
from rig.hooks.model_tensors import torchrec_kind
from rig.parity.unreduced import unreduced
from rig.patching import Function, Patches
from rig.replay.activations import Activations
from rig.replay.optimizer_steps import OptimizerSteps
from rig.replay.script import one_process, precision, saved, several_devices, sharding, state, switches
from rig.replay.script.draws import Draws
from rig.replay.script.feed import Feed, rank_and_size
from rig.replay.script.fused import FusedTables
from rig.replay.script.loaders import Loaders
from rig.replay.script.local_tensor import LocalTensor
from rig.replay.script.loop_variables import LoopVariables
from rig.replay.script.manual import ManualOptimizer
from rig.replay.script.names import Names
from rig.replay.script.spec import TraceSpec
from rig.store.traces import Array, Place, StepTrace, Trace, TraceFolder

_Settings = dict[str, float | tuple[float, ...]]
_MOST_SAVED_BYTES = 8 << 30  # of weights and gradients. A large model is recorded for fewer steps, but at least two


class Tracer:
    def __init__(self, patches: Patches, spec: TraceSpec) -> None:
        self._spec, self._folder = spec, TraceFolder(Path(spec.folder))
        self._source = None if spec.source is None else TraceFolder(Path(spec.source))
        self._trace = trace = Trace(torch=str(torch.__version__))
        recorded = self._source.load() if self._source else []
        self._feed = feed = Feed(spec, trace, recorded)
        trace.by_update = unreduced(recorded) if recorded and not spec.stored else []
        self._variables, self._has_batch = LoopVariables(feed) if spec.variables else None, False
        self._names, self._activations = Names(patches), Activations()
        self._manual = ManualOptimizer(patches, self._names.modules, spec.manual)
        self._direct: set[type] = set()  # the classes whose `forward` is patched
        if spec.direct:
            self._names.on_optimizer.append(partial(self._follow_direct_calls, patches))
        trace.manual, trace.direct = spec.manual, spec.direct
        self._saver: saved.Saver | None = None
        self._fused = FusedTables(patches, feed)
        self._gradients: dict[tuple[str, int], saved.Saved] = {}  # the recorded ones of this step
        self._updated = Counter[str]()  # how often each tensor was updated in it
        self._stepping: list[str] = []  # the tensors of the latest update
        self._step: StepTrace | None = None
        self._steps, self._updates, self._optimizer = spec.steps, 0, OptimizerSteps()
        self._scheduler_steps, self._in_scheduler, self._done = [0, 0], False, False
        self._own_settings: list[tuple[dict[str, Any], _Settings, _Settings]] = []  # and the recorded ones
        switches.install(patches, self._switched_off, keep_autocast=spec.stored)
        if spec.stored:
            precision.install(patches, trace.precisions, self._switched_off)
        if spec.one_process:
            one_process.install(patches)
            sharding.shrink_meshes(patches, partial(setattr, trace, "mesh"))
        elif spec.source is None:
            trace.one_device = True
            several_devices.install(patches, partial(setattr, trace, "one_device", False))
        Loaders(patches, feed)
        Draws(patches, feed, lambda: self._names.has_optimizer, lambda: self._activations.depth)
        patches.wrap(nn.Module, "_call_impl", self._forward)
        patches.wrap(nn.DataParallel, "forward", self._direct_call)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(LRScheduler, "step", self._schedule)
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils, name, self._clip)
        for name in ("all_gather", "all_gather_into_tensor"):
            patches.wrap(torch.distributed, name, self._gather)
        patches.wrap(Tensor, "bfloat16", self._round)
        sharding.on_clipping(patches, self._before_clipping)
        self._optimizer.install(patches, lambda: self._done, self._before_update, self._after_step)

    def _switched_off(self, what: str, rate: float | None = None) -> None:
        if rate is not None and not self._done and float(rate) not in (rates := self._trace.rates.setdefault(what, [])):
            rates.append(float(rate))
        if what not in self._trace.switched_off:
            self._trace.switched_off.append(what)

    def _follow_direct_calls(self, patches: Patches) -> None:
        """A script may call a model's `forward` itself. If the model calls no module either, nothing else shows it."""
        plain = (each for each in self._names.models() if not isinstance(each, torch.jit.ScriptModule))
        for kind in {type(each) for each in plain} - self._direct:
            self._direct.add(kind)
            patches.wrap(kind, "forward", self._direct_call)

    def _direct_call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if frames.is_inside_module():
            return original(module, *args, **kwargs)
        return self._forward(original, module, *args, **kwargs)

    def _look_for_manual_update(self) -> None:
        if self._spec.manual and torch.is_grad_enabled():
            self._manual.begin()
        if not self._manual.has_updated():
            return
        if self._manual.optimizer is None:
            self._trace.manual = True
            self._give_up()
            return
        with self._manual.gradients_restored():
            self._before_update(self._manual.optimizer)
        self._after_step()

    def _forward(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._lacks_optimizer and not self._activations.depth:
            self._look_for_manual_update()
        if self._feed.paused or not self._names.has_optimizer or torchrec_kind(module) == "internal":
            return original(module, *args, **kwargs)
        if not self._activations.depth:
            self._report_progress()
            if self._updates and len(self._trace.steps) >= self._steps:
                self._finish()
            elif torch.is_grad_enabled() and (self._step is None or self._updates) and not self._in_optimizer:
                self._begin()
        if self._step is None or not torch.is_grad_enabled():
            return original(module, *args, **kwargs)
        if self._variables is not None and not self._has_batch:
            self._has_batch = True
            with self._feed.unrecorded():
                self._variables.at_forward((args, kwargs))
            self._feed.doubts, self._feed.random_states = [], []  # they are about a batch that has been replaced
        if isinstance(module, nn.DataParallel):
            self._trace.replicas = max(self._trace.replicas, len(module.device_ids))
        return self._activations.call(original, module, args, kwargs)

    def _begin(self) -> None:
        names, trace, number = self._names, self._trace, len(self._trace.steps)
        trace.rank, trace.ranks = rank_and_size()
        self._step = step = StepTrace(scheduler_steps=(self._scheduler_steps[0], self._scheduler_steps[1]))
        self._updates, self._scheduler_steps = 0, [0, 0]
        with self._feed.unrecorded():
            self._describe()
            step.weights = self._sketch_weights()
            if self._spec.stored:
                trace.precisions |= precision.tf32(each.tensor for each in names.tensors.values())
                rest = {
                    name: each for name, each in names.tensors.items() if name not in step.weights and not each.is_empty
                }
                step.untrained = {name: state.sketch_weights(each, finite=True) for name, each in rest.items()}
            else:
                switches.use_full_precision()
            trace.epsilons |= {name: torch.finfo(names.tensors[name].tensor.dtype).eps for name in step.weights}
            if self._source is not None:
                self._replay_weights(self._source, step, number)
            else:
                size = sum(2 * math.prod(each.shape) * each.tensor.element_size() for each in self._trained().values())
                self._steps = min(self._steps, max(2, _MOST_SAVED_BYTES // max(1, size)))
                self._saver = self._saver or saved.Saver(self._folder, trace.rank)
                self._saver.weights(number, names.tensors)
            if self._spec.perturbation:
                state.perturb(names.tensors.values(), self._spec.perturbation, number)
            self._fused.begin(names.tensors)
        if not number:
            self._feed.random_states.clear()  # those of the set-up, whose results are overwritten

    def _describe(self) -> None:
        """Name the tensors, and note what this rank holds of each."""
        names, trace, follows = self._names, self._trace, self._spec.follows
        if not trace.steps and self._folder.places.exists():
            places = msgspec.json.decode(self._folder.places.read_bytes(), type=list[dict[str, Place]])
            trace.places = places[trace.rank] if len(places) == trace.ranks else {}
        trace.follows = follows[trace.rank] if len(follows) == trace.ranks else None
        names.update(trace.places)
        trace.unreadable = list(dict.fromkeys([*trace.unreadable, *names.unreadable]))
        for name, held in names.tensors.items():
            trace.shapes[name] = held.shape
            if held.box is not None:
                trace.sharded[name] = held.shard.by if held.shard else "hand"
                trace.boxes |= {} if held.is_empty else {name: (held.box.key, held.box.numel)}
            trace.fused += [name] * (held.fused_rate is not None and name not in trace.fused)
            trace.doubts |= {name: held.doubt} if held.doubt else {}

    def _replay_weights(self, source: TraceFolder, step: StepTrace, number: int) -> None:
        first = self._feed.source[0]
        self._steps = min(self._steps, len(first.steps))
        sharding.drop_gathered_weights(self._names.modules())
        number = 0 if self._spec.repeated else number
        misfits = state.overwrite_weights(self._names.tensors, saved.weights(source, number, first.ranks))
        step.doubts += [f"{name} has another shape in the replay" for name in misfits]
        self._gradients = saved.gradients(source, number, first.ranks)
        self._updated.clear()

    def _backward(self, original: Function, roots: Any, *args: Any, **kwargs: Any) -> None:
        if self._feed.paused or self._step is None:
            original(roots, *args, **kwargs)
            if self._lacks_optimizer:
                self._manual.after_backward()
            elif not (self._feed.paused or self._trace.steps or self._spec.direct or self._source):
                self._trace.direct = True
                self._give_up()
            return
        with self._feed.unrecorded():  # checkpointing calls modules again
            original(roots, *args, **kwargs)
        with devices.current.suspended():
            tensors = (each for each in (roots if isinstance(roots, Sequence) else [roots]) if isinstance(each, Tensor))
            loss = sum(float(each.detach().sum().real) for each in tensors)
        self._step.micro_batches.append(self._activations.take(loss))
        self._step.where = self._step.where or frames.caller()
        self._has_batch = False
        self._keep_doubts(self._step)
        if self._lacks_optimizer:
            self._manual.after_backward()

    def _clip(self, original: Function, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._before_clipping(parameters)
        return original(parameters, *args, **kwargs)

    def _before_clipping(self, parameters: Iterable[Tensor]) -> None:
        if self._step is not None and not self._feed.paused:
            for name, held in self._unfused(parameters).items():
                if (gradient := held.gradient()) is not None and name not in self._step.unclipped:
                    self._step.unclipped[name] = state.sketch(gradient, held.box)

    def _gather(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._trace.gathers |= self._activations.has_outputs and not self._feed.paused
        return original(*args, **kwargs)

    def _round(self, original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._optimizer.depth and tensor.dtype != torch.bfloat16:
            self._trace.rounded += [name for name in self._stepping if name not in self._trace.rounded]
        return original(tensor, *args, **kwargs)

    def _schedule(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        owners = (frames.owner(frame.f_code.co_filename) for frame in frames.stack())
        self._scheduler_steps[next((each for each in owners if each in ("user", "library")), None) != "user"] += 1
        return original(*args, **kwargs)

    @property
    def _lacks_optimizer(self) -> bool:
        return not self._feed.paused and (self._spec.manual or not self._names.has_optimizer)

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
            self._fused.finish(step)
            tensors = self._unfused(each for group in optimizer.param_groups for each in group["params"])
            self._stepping = list(tensors)
            gradients = {name: held.gradient() for name, held in tensors.items()}
            for name, gradient in ((name, each) for name, each in gradients.items() if not tensors[name].is_empty):
                step.gradients.setdefault(name, None if gradient is None else state.sketch(gradient, tensors[name].box))
            for group in optimizer.param_groups:
                if first := next(iter(self._unfused(group["params"])), None):
                    step.settings[first] = _settings(group)
                    if self._source is not None:
                        recorded = self._feed.source[0].steps[number].settings.get(first, {})
                        _overwrite_settings(group, recorded)
                        self._own_settings.append((group, step.settings[first], recorded))
            if self._saver is not None:
                self._saver.gradients(number, update, self._names.tensors, gradients)
            for name, held in tensors.items():
                if name not in self._trace.by_update:
                    state.overwrite_gradient(held, self._gradients.get((name, self._updated[name])))
                self._updated[name] += 1

    def _after_step(self) -> None:
        if self._step is None or not self._updates:
            return
        while self._own_settings:  # the script's schedule goes on from its own values
            group, own, recorded = self._own_settings.pop()
            _overwrite_settings(
                group,
                {key: own[key] for key, now in _settings(group).items() if now == recorded.get(key) and key in own},
            )
        tensors = {name: self._names.tensors[name] for name in self._stepping}
        sizes = {
            name: math.prod(each.shape)
            for name, each in tensors.items()
            if each.tensor.grad is not None and each.box is None
        }
        if smallest := min(sizes, key=sizes.__getitem__, default=None):
            self._step.stepped[smallest] = state.sketch_weights(tensors[smallest])
        self._feed.check_random_states()
        self._keep_doubts(self._step)
        # The script may end at any time. The weights after an earlier step are read when the next one begins.
        self._trace.last_weights = self._sketch_weights() if len(self._trace.steps) >= self._steps else {}
        self._folder.save(self._trace)

    def _keep_doubts(self, step: StepTrace) -> None:
        feed = self._feed
        step.doubts += feed.doubts
        step.random_states += feed.random_states
        feed.doubts, feed.random_states = [], []

    def _give_up(self) -> None:
        """The recording is made again, and then looks for what its trace now says from the start."""
        self._trace.rank, self._trace.ranks = rank_and_size()
        self._finish()

    def _finish(self) -> None:
        """The script goes on until the supervisor ends it, since its peers may still need it in a collective."""
        self._done = self._feed.paused = True
        self._step = None
        self._folder.save(self._trace)
        self._folder.done(self._trace.rank).write_text(str(self._trace.ranks))

    def _unfused(self, tensors: Iterable[Tensor]) -> dict[str, LocalTensor]:
        return {name: each for name, each in self._names.of(tensors).items() if not each.fused_rate}

    def _trained(self) -> dict[str, LocalTensor]:
        tensors = ((name, self._names.tensors[name]) for name in self._names.trained)
        return {name: each for name, each in tensors if each.tensor.requires_grad or each.fused_rate}

    def _sketch_weights(self) -> dict[str, Array]:
        return {name: state.sketch_weights(each) for name, each in self._trained().items() if not each.is_empty}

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
