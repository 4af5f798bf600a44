"""`ZeroRedundancyOptimizer`: the rank that holds each parameter's state, and the age of a consolidated state."""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from rig.containers import is_instance
from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.recorder import around
from rig.patching import Function, Patches
from rig.store.events import Unconsolidated

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"
_CLASS = f"{_MODULE}.ZeroRedundancyOptimizer"


class ZeroAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # since consolidation

    def install(self, patches: Patches) -> None:
        patches.after_import(_MODULE, partial(self._patch, patches))

    def _patch(self, patches: Patches, module: ModuleType) -> None:
        around(patches, module.ZeroRedundancyOptimizer, "_local_step", self._step)
        around(patches, module.ZeroRedundancyOptimizer, "consolidate_state_dict", self._consolidate)
        around(patches, module.ZeroRedundancyOptimizer, "state_dict", self._state_dict)

    def _step(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer._overlap_with_ddp:
            what = "the updates of ZeroRedundancyOptimizer with overlap_with_ddp"
            self._recorder.unchecked(("step", "gradient"), what, "DDP makes them during backward", whole=True)
        if optimizer in self._updates:
            self._updates[optimizer] += 1
        return original(optimizer, *args, **kwargs)

    def _consolidate(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._updates[optimizer] = 0

    def _state_dict(self, original: Function, optimizer: Any) -> Any:
        """torch raises only if the state has never been consolidated."""
        result = original(optimizer)
        with self._recorder.observing("ZeroRedundancyOptimizer's state_dict", "step"):
            if (updates := self._updates.get(optimizer)) and (result["state"] or holder_of(optimizer).state):
                parameters = self._models.trainables().items()
                remote = (name for name, each in parameters if owner_of(optimizer, each) not in (None, dist.get_rank()))
                self._recorder.emit(Unconsolidated(updates=updates, name=next(remote, None), where=frames.caller()))
        return result


def holder_of(optimizer: Any) -> Optimizer:
    """The optimizer that holds this rank's state, and knows all the settings."""
    sharded = is_instance(optimizer, _CLASS)
    holder: Optimizer = optimizer.optim if sharded and not optimizer._overlap_with_ddp else optimizer
    return holder


def owner_of(optimizer: Any, parameter: Tensor) -> int | None:
    """The one rank that holds the parameter's state. `None` if each rank has its own."""
    if holder_of(optimizer) is optimizer or parameter not in optimizer._param_to_rank:
        return None
    return dist.get_global_rank(optimizer.process_group, optimizer._param_to_rank[parameter])
