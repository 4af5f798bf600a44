"""Records which tensors DistributedDataParallel synchronises, and when it reduces."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from rig.hooks import frames, torchrec
from rig.hooks.backends import backend_name
from rig.hooks.clock import Clock
from rig.hooks.compiled import uncompiled
from rig.hooks.model_tensors import is_readable, keeps_statistics
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.patching import Patches
from rig.store.events import Buffers, Parted, Rejoined, Wrapping


@dataclass
class Wrapper:
    """What is known of one DDP."""

    parameters: list[str]  # those that it reduces
    carried: int  # how many it holds, frozen ones too
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]]  # those to compare, each with its module and name there
    allows_unused: bool = False
    hooked: bool = False
    unchecked: str | None = None  # why its gradients cannot be held to the mean
    parted: bool = False
    armed: bool = False  # the next backward pass through it will reduce
    awaited: set[str] = field(default_factory=set)  # the parameters that no pass has reached since it was armed
    reductions: int = 0


class DDPHooks:
    def __init__(self, recorder: Recorder, models: Models, clock: Clock) -> None:
        self._recorder, self._models, self._clock = recorder, models, clock
        self._wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, Wrapper] = weakref.WeakKeyDictionary()
        self._inventory = 0
        self.reductions = 0
        recorder.on_step(self._reset)

    def install(self, patches: Patches) -> None:
        around(patches, DistributedDataParallel, "__init__", self._construct)
        around(patches, DistributedDataParallel, "_post_forward", self._after_forward)
        uncompiled(DistributedDataParallel._post_forward)  # under `torch.compile`, DDP's forward runs between graphs
        around(patches, Join, "__enter__", self._enter_join)
        around(patches, Join, "__exit__", self._leave_join)

    def wrappers(self) -> list[Wrapper]:
        return list(self._wrappers.values())

    def journal_buffers(self) -> None:
        fingerprints = {}
        for wrapper in self.wrappers():
            for name, (module, key) in wrapper.buffers.items():
                if (buffer := getattr(module(), key, None)) is not None and is_readable(buffer):
                    fingerprints[name] = self._recorder.meter.fingerprint(buffer)
        if fingerprints:
            self._recorder.emit(Buffers(fingerprints=fingerprints))

    def _reset(self) -> None:
        self.reductions = 0

    def _construct(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        wrapper = None
        if dist.is_initialized():
            with self._recorder.observing("DDP's constructor", "step", "placement"):
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                mesh = given.get("device_mesh")
                group = given.get("process_group") or (None if mesh is None else mesh.get_group())
                if _is_followed(given["module"]):
                    self._level(group)
                    wrapper = self._describe(given["module"], group, given.get("broadcast_buffers") is not False)
                    for name in wrapper.parameters:
                        self._models.history[name].sweep = 0
        original(*args, **kwargs)
        if wrapper is not None:
            self._wrappers[args[0]] = wrapper
            with self._recorder.observing("DDP's constructor", "reduction"):
                self._note_other_reducers(args[0], wrapper)

    def _note_other_reducers(self, ddp: DistributedDataParallel, wrapper: Wrapper) -> None:
        """These reduce a gradient from a hook of its own, before the rig's hook can read the local one."""
        if ddp._use_python_reducer:
            wrapper.unchecked = "torch's Python reducer combines them before the rig can read them"
        elif ddp._delay_all_reduce_params:
            wrapper.unchecked = "with delay_all_reduce_named_params they may be combined before the rig can read them"
        if wrapper.unchecked:
            self._recorder.unchecked("reduction", "some of DDP's gradients", wrapper.unchecked)

    def _level(self, group: Any) -> None:
        """Some ranks may have trained alone before, as in a search for the learning rate."""
        if not self._clock.running or self._recorder.joining:
            return
        self._clock.advance()
        if dist.get_world_size(group) == dist.get_world_size():
            self._recorder.sample_from_here()
            self._recorder.flush()
            self._recorder.tell(Rejoined())

    def _describe(self, module: nn.Module, group: Any, with_buffers: bool, reduced: list[str] | None = None) -> Wrapper:
        self._models.adopt_for_good(module)
        model_tensors = self._models.model_tensors()
        self._models.journal(model_tensors)
        self._inventory = self._models.inventories
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        named = [*module.named_parameters(), *(module.named_buffers() if with_buffers else ())]
        carried = [
            known for name, each in named if name not in ignored and (known := model_tensors.tensors.get(id(each)))
        ]
        for known in carried:
            self._models.history[known.name].synced = True
        parameters = [known for known in carried if known.role == "parameter"]
        reduced = [known.name for known in parameters if known.tensor.requires_grad] if reduced is None else reduced
        self._recorder.tell(
            Wrapping(
                wrapper="DistributedDataParallel",
                carried=[known.name for known in carried],
                frozen=sorted({known.name for known in parameters} - set(reduced)),
                ranks=tuple(dist.get_process_group_ranks(group or dist.group.WORLD)),
                backend=backend_name(dist.get_backend(group)),
                where=frames.caller(),
            )
        )
        buffers = {
            known.name: (weakref.ref(known.module), known.name.rpartition(".")[2])
            for known in carried
            if known.role == "buffer" and known.module is not None and not keeps_statistics(known.module, known.name)
        }
        return Wrapper(reduced, len(parameters), buffers)

    def _after_forward(self, original: Callable[..., Any], ddp: DistributedDataParallel, output: Any) -> Any:
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync and _is_followed(ddp.module):
            self._clock.training_goes_on()  # a compiled forward pass may have run no other hook
            self.reductions += 1
            with self._recorder.observing("DDP's forward pass", "reduction", "step"):
                self._arm(ddp)
        return original(ddp, output)

    def _arm(self, ddp: DistributedDataParallel) -> None:
        if ddp not in self._wrappers:  # built before the hooks were
            self._wrappers[ddp] = self._describe(ddp.module, ddp.process_group, ddp.broadcast_buffers)
            self._note_other_reducers(ddp, self._wrappers[ddp])
        elif self._inventory != self._models.inventories:
            self._take_in_latecomers()
        wrapper = self._wrappers[ddp]
        wrapper.armed, wrapper.allows_unused = True, ddp.find_unused_parameters or ddp.static_graph
        wrapper.awaited = set(wrapper.parameters)
        if not ddp.broadcast_buffers:
            wrapper.buffers.clear()
        if any(hasattr(each, "_in_backward_optimizers") for each in ddp._module_parameters):
            wrapper.unchecked = "an optimizer applies and clears them during backward"
        elif ddp._comm_hooks:
            hook = ddp._comm_hooks[-1][0]
            name, home = getattr(hook, "__name__", ""), getattr(hook, "__module__", None) or ""
            wrapper.hooked = not (home.startswith("torch.") and name == "allreduce_hook")
            lossy = wrapper.hooked and home.startswith("torch.")
            if lossy:
                wrapper.unchecked = f"{name} changes them on purpose"
            if lossy and name == "post_localSGD_hook" and not wrapper.parted:
                wrapper.parted = True
                self._recorder.tell(Parted(names=wrapper.parameters))

    def _take_in_latecomers(self) -> None:
        """A parameter that is added to a wrapped model is meant to be kept in step, though DDP will not do it."""
        self._inventory = self._models.inventories
        for ddp, wrapper in list(self._wrappers.items()):
            known = sum(name not in ddp.parameters_to_ignore for name, _ in ddp.module.named_parameters())
            if known > wrapper.carried:
                wrapper.carried = known
                self._describe(ddp.module, ddp.process_group, ddp.broadcast_buffers, wrapper.parameters)

    def _enter_join(self, original: Callable[..., Any], join: Join) -> Any:
        self._recorder.joining = join._enable
        return original(join)

    def _leave_join(self, original: Callable[..., Any], join: Join, kind: Any, *details: Any) -> Any:
        self._recorder.phase("waiting in Join for the ranks that still have data")
        result = original(join, kind, *details)
        if kind is None and self._recorder.joining:  # a crash inside Join is judged as such
            self._recorder.joining = False
            for history in self._models.history.values():
                history.sweep = 0
            for wrapper in self.wrappers():
                wrapper.reductions = 0
            if self._clock.running:
                self._clock.advance()
                self._recorder.sample_from_here()
                self._recorder.emit(Rejoined())
        return result


def _is_followed(module: nn.Module) -> bool:
    """TorchRec puts its data-parallel tables into a DDP of their own."""
    return torchrec.kind_of(module) is None
