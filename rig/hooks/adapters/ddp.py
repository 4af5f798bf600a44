"""DistributedDataParallel: records which tensors it synchronises, and when it reduces."""

import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from rig.hooks import activities, frames
from rig.hooks.adapters.adapter import Adapter, Reducer
from rig.hooks.compiled import uncompiled
from rig.hooks.model_tensors import is_readable, keeps_statistics, torchrec_kind
from rig.hooks.process_groups import backend_name
from rig.hooks.recorder import around
from rig.patching import Function, Patches
from rig.store.events import ENTERING_DDP, Buffers, Parted, Rejoined, Wrapping


class _Wrapper(Reducer, kw_only=True):
    parameter_count: int  # frozen ones included
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]]  # those to compare, each with its module and name there
    local_sgd: bool = False


class DDPAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, _Wrapper] = weakref.WeakKeyDictionary()
        self._inventory = 0

    def matches(self, kind: type) -> bool:
        return issubclass(kind, DistributedDataParallel)

    def install(self, patches: Patches) -> None:
        around(patches, DistributedDataParallel, "__init__", self._construct)
        around(patches, DistributedDataParallel, "_post_forward", self._after_forward)
        uncompiled(DistributedDataParallel._post_forward)  # under `torch.compile`, DDP's forward runs between graphs
        around(patches, Join, "__enter__", self._enter_join)
        around(patches, Join, "__exit__", self._leave_join)
        patches.after_import(
            "torch.distributed.pipelining.stage",
            lambda module: around(patches, module._PipelineStageBase, "backward_maybe_with_nosync", self._in_stage),
        )

    def before_forward(self, module: nn.Module) -> None:
        activities.begin(ENTERING_DDP)

    def before_update(self) -> None:
        if not self._wrappers:
            return
        places = (place for wrapper in self.reducers() for place in wrapper.buffers.items())
        buffers = {name: getattr(module(), key, None) for name, (module, key) in places}
        if readable := {name: each for name, each in buffers.items() if each is not None and is_readable(each)}:
            self._recorder.emit(Buffers(fingerprints=self._recorder.meter.fingerprints(readable)))

    def reducers(self) -> list[_Wrapper]:
        return list(self._wrappers.values()) if self._wrappers else []

    def _construct(self, original: Function, *args: Any, **kwargs: Any) -> None:
        wrapper, aligned = None, False
        if dist.is_initialized():
            with self._recorder.observing("DDP's constructor", "step", "placement"):
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                mesh = given.get("device_mesh")
                group = given.get("process_group") or (None if mesh is None else mesh.get_group())
                if _is_followed(given["module"]):
                    aligned = self._align_steps(group)
                    wrapper = self._describe(given["module"], group, given.get("broadcast_buffers") is not False)
                    for name in wrapper.parameters:
                        self._models.history[name].sweep = 0
        for listener in self.before_broadcast:
            listener()
        original(*args, **kwargs)
        for listener in self.after_broadcast:
            listener()
        if aligned:
            self._clock.after_synchronising()
        if wrapper is not None:
            self._wrappers[args[0]] = wrapper
            with self._recorder.observing("DDP's constructor", "reduction"):
                self._note_other_reducers(args[0], wrapper)

    def _note_other_reducers(self, ddp: DistributedDataParallel, wrapper: _Wrapper) -> None:
        """These reduce a gradient from a hook of its own, before the rig's hook can read the local one."""
        if ddp._use_python_reducer:
            wrapper.unchecked = "torch's Python reducer combines them before the rig can read them"
        elif ddp._delay_all_reduce_params:
            wrapper.unchecked = "with delay_all_reduce_named_params they may be combined before the rig can read them"
        if wrapper.unchecked:
            self._recorder.unchecked("reduction", "some of DDP's gradients", wrapper.unchecked)

    def _align_steps(self, group: Any) -> bool:
        """Some ranks may have trained alone before, as in a search for the learning rate. True if all ranks meet."""
        if not self._clock.running or self._recorder.joining:
            return False
        if all_ranks := dist.get_world_size(group) == dist.get_world_size():
            self._clock.before_synchronising()
        self._clock.advance()
        if all_ranks:
            self._recorder.sample_from_here()
            self._recorder.flush()
            self._recorder.tell(Rejoined())
        return all_ranks

    def _describe(
        self, module: nn.Module, group: Any, with_buffers: bool, reduced: list[str] | None = None
    ) -> _Wrapper:
        self._models.adopt_permanently(module)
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
        return _Wrapper(reduced, parameter_count=len(parameters), buffers=buffers)

    def _after_forward(self, original: Function, ddp: DistributedDataParallel, output: Any) -> Any:
        if torch.is_grad_enabled():
            self._recorder.no_sync = not ddp.require_backward_grad_sync
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync and _is_followed(ddp.module):
            self._clock.training_continues()  # a compiled forward pass may have run no other hook
            self._recorder.reductions += 1
            with self._recorder.observing("DDP's forward pass", "reduction", "step"):
                self._arm(ddp)
        return original(ddp, output)

    def _in_stage(self, original: Function, stage: Any, kind: str, given: Any, last_backward: bool = False) -> Any:
        """A pipeline stage makes all forward passes under `no_sync`, and arms the reducer itself."""
        if last_backward and isinstance(stage.submod, DistributedDataParallel):
            self._recorder.reductions += 1
            with self._recorder.observing("DDP's forward pass", "reduction", "step"):
                self._arm(stage.submod)
        return original(stage, kind, given, last_backward)

    def _arm(self, ddp: DistributedDataParallel) -> None:
        if ddp not in self._wrappers:  # built before the hooks were
            self._wrappers[ddp] = self._describe(ddp.module, ddp.process_group, ddp.broadcast_buffers)
            self._note_other_reducers(ddp, self._wrappers[ddp])
        elif self._inventory != self._models.inventories:
            self._add_new_parameters()
        wrapper = self._wrappers[ddp]
        wrapper.armed, wrapper.allows_unused = True, ddp.find_unused_parameters or ddp.static_graph
        wrapper.copies = not (
            wrapper.allows_unused or wrapper.unchecked or ddp.gradient_as_bucket_view or ddp._comm_hooks
        )
        wrapper.awaited = set(wrapper.parameters)
        if not ddp.broadcast_buffers:
            wrapper.buffers.clear()
        if any(hasattr(each, "_in_backward_optimizers") for each in ddp._module_parameters):
            wrapper.unchecked = "an optimizer applies and clears them during backward"
        elif ddp._comm_hooks:
            hook = ddp._comm_hooks[-1][0]
            name, package = getattr(hook, "__name__", ""), getattr(hook, "__module__", None) or ""
            wrapper.hooked = not (package.startswith("torch.") and name == "allreduce_hook")
            lossy = wrapper.hooked and package.startswith("torch.")
            if lossy:
                wrapper.unchecked = f"{name} changes them on purpose"
            if lossy and name == "post_localSGD_hook" and not wrapper.local_sgd:
                wrapper.local_sgd = True
                self._recorder.tell(Parted(names=wrapper.parameters))

    def _add_new_parameters(self) -> None:
        """A parameter that is added to a wrapped model should be synchronised too, but DDP will not do it."""
        self._inventory = self._models.inventories
        for ddp, wrapper in list(self._wrappers.items()):
            known = sum(name not in ddp.parameters_to_ignore for name, _ in ddp.module.named_parameters())
            if known > wrapper.parameter_count:
                wrapper.parameter_count = known
                self._describe(ddp.module, ddp.process_group, ddp.broadcast_buffers, wrapper.parameters)

    def _enter_join(self, original: Function, join: Join) -> Any:
        self._recorder.joining = join._enable
        return original(join)

    def _leave_join(self, original: Function, join: Join, kind: Any, *details: Any) -> Any:
        if kind is None and self._recorder.joining:
            self._clock.before_synchronising()
        self._recorder.phase("waiting in Join for the ranks that still have data")
        result = original(join, kind, *details)
        if kind is None and self._recorder.joining:  # after an exception, the crash must show that it was inside Join
            self._clock.after_synchronising()
            self._recorder.joining = False
            for history in self._models.history.values():
                history.sweep = 0
            for wrapper in self.reducers():
                wrapper.reductions = 0
            if self._clock.running:
                self._clock.advance()
                self._recorder.sample_from_here()
                self._recorder.emit(Rejoined())
        return result


def _is_followed(module: nn.Module) -> bool:
    """TorchRec puts its data-parallel tables into a DDP of their own."""
    return torchrec_kind(module) is None
