"""Hooks the backward pass: which old gradients it adds to, and which parameters it reaches."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch

from rig.hooks import frames
from rig.hooks.caught import CaughtHooks
from rig.hooks.clock import Clock
from rig.hooks.compiled import uncompiled
from rig.hooks.dropped import DroppedHooks
from rig.hooks.forward import ForwardHooks
from rig.hooks.inputs import InputHooks
from rig.hooks.manual_updates import ManualUpdates
from rig.hooks.masks import MaskHooks
from rig.hooks.meter import Read, is_only_rank
from rig.hooks.model_tensors import ids_of_parameters, is_readable
from rig.hooks.models import Models
from rig.hooks.optimizers import OptimizerHooks
from rig.hooks.recorder import Recorder, around
from rig.hooks.reductions import ReductionHooks
from rig.hooks.scaling import ScalingHooks
from rig.patching import Function, Patches
from rig.store.events import IdleClip, Loss

_CLIPPED_STEPS = 4


@dataclass
class BackwardHooks:
    """It holds the one hook on `backward`, `zero_grad` and each clipping function, and calls the others from there."""

    _recorder: Recorder
    _models: Models
    _clock: Clock
    _forward: ForwardHooks
    _inputs: InputHooks
    _reductions: ReductionHooks
    _optimizers: OptimizerHooks
    _scaling: ScalingHooks
    _caught: CaughtHooks
    _manual: ManualUpdates
    _dropped: DroppedHooks
    _masks: MaskHooks
    _running: bool = False
    _last_gradient: tuple[str, int, int] | None = None  # name, id and version of one that the last pass wrote
    ungraded: list[str] = field(default_factory=list)  # trainable parameters without a gradient after the last pass
    on_backward: list[Callable[[Sequence[object]], None]] = field(default_factory=list)  # before it, with its roots

    def install(self, patches: Patches) -> None:
        around(patches, torch.autograd, "backward", self._backward)
        uncompiled(torch.autograd.backward)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            around(patches, owner, "zero_grad", self._zero_grad)
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):  # the first calls the second
            around(patches, torch.nn.utils, name, self._clip)
        patches.after_import(
            "torch.distributed.fsdp.fully_sharded_data_parallel",
            lambda module: around(patches, module.FullyShardedDataParallel, "clip_grad_norm_", self._clip),
        )

    def _zero_grad(self, original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        self._manual.before_zero_grad()
        self._reductions.before_zero_grad(owner)
        if not (args[0] if args else kwargs.get("set_to_none", True)):
            with self._recorder.observing("gradients that are cleared", "gradient"):
                self._note_zeroed(owner)
        return original(owner, *args, **kwargs)

    def _note_zeroed(self, owner: torch.optim.Optimizer | torch.nn.Module) -> None:
        """An update that follows cannot tell these from gradients that backward has left zero."""
        if pending := [(name, each) for name, each in self._models.history.items() if each.added_to]:
            own = ids_of_parameters(owner)
            for name, history in pending:
                history.zeroed |= id(self._models.registered(name)) in own

    def _clip(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
        self._scaling.before_clipping(limit)
        self._reductions.before_clipping()
        self._dropped.before_rescaling()
        if self._recorder.step < _CLIPPED_STEPS and isinstance(limit, Real) and math.isfinite(limit):
            with self._recorder.observing("gradients before clipping", "gradient"):
                if self._has_nothing_to_clip(args[0] if args else kwargs.get("parameters")):
                    self._recorder.tell(IdleClip(where=frames.caller()))
        return original(*args, **kwargs)

    def _has_nothing_to_clip(self, given: object) -> bool:
        """Either its generator is used up, or no backward pass has followed the last update."""
        if inspect.isgenerator(given) and inspect.getgeneratorstate(given) == inspect.GEN_CLOSED:
            return True
        # Without a backward pass, the gradients come from `torch.autograd.grad`.
        return self._last_gradient is not None and not any(each.added_to for each in self._models.history.values())

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> None:
        roots = args[0] if args else kwargs.get("tensors")
        roots = roots if isinstance(roots, tuple | list) else [roots]
        if self._running:  # checkpointing and torch function modes call it again
            self._run(roots, original, args, kwargs)
            return
        self._optimizers.count_compiled_step()
        self._manual.training_continues()
        self._clock.before_backward()
        self._forward.before_backward(roots)
        self._inputs.before_backward(roots[0] if roots else None)
        for listener in self.on_backward:
            listener(roots)
        self._recorder.phase("backward")
        self._models.updated_in_backward.clear()
        before: dict[str, tuple[torch.Tensor, int]] = {}
        with self._recorder.observing("gradients before backward", "gradient", "reduction"):
            trainables = self._models.trainables()
            before = self._find_leftovers(trainables)
            self._reductions.before_backward(trainables)
            self._dropped.before_backward(trainables)
            self._masks.before_backward(trainables, self._optimizers.held)
            self._journal_loss(self._scaling.unscaled(roots), self._accumulates(trainables))
        self._running = True
        try:
            self._run(roots, original, args, kwargs)
        except Exception as error:
            self._caught.raised(error)
            raise
        finally:
            self._running = False
            self._reductions.detach()
            self._masks.detach()
        with self._recorder.observing("gradients after backward", "gradient", "reduction"):
            trainables = self._models.trainables()
            self._find_reached(trainables, before)
            self._reductions.after_backward(trainables)
            self._dropped.after_backward(
                trainables, self._last_gradient and self._last_gradient[0], self._inputs.differentiated
            )
            self._masks.after_backward(trainables)
            self._manual.after_backward(trainables)
        self._scaling.after_backward(roots)
        self._recorder.heartbeat("the code after backward")

    def _run(self, roots: Sequence[object], original: Function, args: Any, kwargs: Any) -> None:
        completed = False
        self._reductions.enter_graph(roots)
        try:
            original(*args, **kwargs)
            completed = True
        finally:
            self._reductions.leave_graph(completed)

    def _accumulates(self, trainables: dict[str, torch.Tensor]) -> bool:
        """Whether the last pass's gradients are still there, neither applied nor cleared."""
        if self._last_gradient is None or (name := self._last_gradient[0]) not in trainables:
            return False
        gradient = trainables[name].grad
        unchanged = gradient is not None and (name, id(gradient), gradient._version) == self._last_gradient
        return unchanged and self._models.history[name].added_to

    def _journal_loss(self, root: object, accumulated: bool) -> None:
        """A script's loss is what it calls backward on. The rig's own loop journals its loss itself."""
        wanted = self._clock.running and self._recorder.sampled
        if wanted and isinstance(root, torch.Tensor) and is_readable(root) and root.numel() == 1:
            value = self._recorder.meter.number(root.reshape(()) if root.dim() else root)
            self._recorder.emit(Loss(value=value, accumulated=accumulated, divisor=_divisor(root)))

    def note_leftovers(self, names: list[str]) -> None:
        trainables = self._models.trainables()
        self._find_leftovers({name: trainables[name] for name in names if name in trainables})

    def _find_leftovers(self, trainables: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, int]]:
        """The gradients that were applied and are still there, with their versions.

        One counts only if no later pass finds it cleared: a GAN's generator leaves some in the critic.
        """
        meter, found, reads = self._recorder.meter, {}, []
        for name, parameter in trainables.items():
            if not (history := self._models.history[name]).applied:
                continue
            if (
                (gradient := parameter.grad) is None
                or (values := history.local_gradient(parameter)) is None
                or not is_readable(values)
                or not self._recorder.sampled
            ):
                history.applied, history.stale = False, None
            else:
                found[name] = (gradient, values._version)
                reads.append(Read("peak", [values]))
        peaks = meter.measure(reads) if reads else []
        for index, name in enumerate(found):
            history = self._models.history[name]
            history.stale = meter.derive(_is_still_stale, history.stale, peaks, index)
        if found:  # each refers to the last pass's until it is resolved, and the next update may never come
            self._recorder.emit(meter.derive(lambda _: None, [self._models.history[name].stale for name in found]))
        return found

    def _find_reached(self, trainables: dict[str, torch.Tensor], before: dict[str, tuple[torch.Tensor, int]]) -> None:
        self.ungraded, histories, last = [], self._models.history, None
        for name, parameter in trainables.items():
            history = histories[name]
            if (gradient := parameter.grad) is None:
                self.ungraded.append(name)
            elif (
                name not in before
                or before[name][0] is not gradient
                or before[name][1] != history.local(gradient)._version
            ):
                history.note_gradient(self._recorder.step)
                last = name, gradient
        if last is not None:
            self._last_gradient = last[0], id(last[1]), last[1]._version


def _divisor(loss: torch.Tensor) -> float:
    """autograd keeps a Python number as a tensor on the CPU."""
    node: Any = loss.grad_fn
    if is_only_rank() or node is None or node.name() != "DivBackward0":
        return 1.0
    if node._raw_saved_other.unpack_hook is not None:  # reading it would run the script's hook
        return 1.0
    with suppress(RuntimeError):  # an earlier pass has freed it, which this one will report
        if (other := node._saved_other).is_cpu and not other.dim() and math.isfinite(value := float(other)):
            return value
    return 1.0


def _is_still_stale(so_far: bool | None, peaks: list[float | None], index: int) -> bool:
    return so_far is not False and peaks[index] != 0
