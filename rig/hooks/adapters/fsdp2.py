"""`fully_shard`, with HSDP: the sharded parameters, and each gradient before and after its reduce-scatter."""

import inspect
import weakref
from collections.abc import Iterator
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.hooks import frames
from rig.hooks.adapters import dtensor
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.model_tensors import ids_of_parameters
from rig.hooks.recorder import around
from rig.hooks.shard_reductions import ShardReductions, journal_slicing
from rig.hooks.shards import Claim
from rig.patching import Function, Patches
from rig.sparse.boxes import Box
from rig.store.events import OldWeights, Uncleared

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_whole = lru_cache(4096)(Box.whole)


class FSDP2Adapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reductions = ShardReductions(self._recorder, self._models, "FSDP")
        self._deferring: weakref.WeakSet[Any] = weakref.WeakSet()  # roots whose last backward pass did not reduce
        self._gathered: weakref.WeakSet[Any] = weakref.WeakSet()  # groups of parameters, since the last update
        # Those that were still gathered at an update: their members' names, with their numbers of updates before it.
        self._kept: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()

    @staticmethod
    def claims(module: nn.Module) -> Iterator[Claim]:
        """During forward and backward, the module itself holds the gathered parameter in place of the sharded one."""
        for group, member in ((each, own) for each in groups_of(module) for own in each.fsdp_params):
            info, sharded = member._module_info, partial(_sharded, weakref.ref(member))
            unreduced = partial(_is_unreduced, weakref.ref(group), weakref.ref(member))
            shard = dtensor.shard_of(member.sharded_param, by="FSDP", parameter=sharded, unreduced=unreduced)
            places = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
            yield from (Claim(owner, key, shard) for owner, key in places)

    def install(self, patches: Patches) -> None:
        patches.after_import(f"{_PACKAGE}._fsdp_state", partial(self._patch_state, patches))
        patches.after_import(f"{_PACKAGE}._fsdp_param_group", partial(self._patch_group, patches))

    def before_update(self) -> None:
        self._reductions.skip_unreceived("the script did not let the backward pass finish")
        while self._gathered:
            if not (group := self._gathered.pop()).is_sharded:
                names = self._models.names_of([each.sharded_param for each in group.fsdp_params])
                self._kept[group] = {name: self._models.history[name].applications for name in names}

    def _patch_state(self, patches: Patches, module: ModuleType) -> None:
        around(patches, module.FSDPState, "_root_post_backward_final_callback", self._finish_backward)

    def _patch_group(self, patches: Patches, module: ModuleType) -> None:
        self._signature = inspect.signature(module.foreach_reduce)
        self._group_signature = inspect.signature(module.FSDPParamGroup.__init__)
        around(patches, module, "foreach_reduce", self._reduce)
        around(patches, module.FSDPParamGroup, "__init__", self._slice)
        around(patches, module.FSDPParamGroup, "_to_unsharded", self._gather)
        around(patches, module.FSDPParamGroup, "pre_forward", self._forward)

    def _slice(self, original: Function, *args: Any, **kwargs: Any) -> None:
        with self._recorder.observing("FSDP's parameters", "step"):
            given = self._group_signature.bind(*args, **kwargs).arguments
            ranks = dtensor.ranks_of(given["mesh_info"].mesh)
            journal_slicing(self._recorder, map(dtensor.local, given["params"]), ranks)
        original(*args, **kwargs)

    def _gather(self, original: Function, group: Any) -> None:
        if group.is_sharded:
            self._gathered.add(group)
            self._kept.pop(group, None)
        original(group)

    def _forward(self, original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
        if group in self._kept and not group.is_sharded and torch.is_grad_enabled():
            history = self._models.history
            updated = (name for name, count in self._kept[group].items() if history[name].applications > count)
            if name := next(updated, None):
                del self._kept[group]
                self._recorder.emit(OldWeights(name=name, where=frames.caller()))
        return original(group, *args, **kwargs)

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        if self._deferring and self._recorder.sampled:
            with self._recorder.observing("FSDP's gradients", "gradient"):
                own, history = ids_of_parameters(owner), self._models.history
                names = (name for name, each in self._models.parameters().items() if id(each) in own)
                if name := next((name for name in names if (shard := history[name].shard) and shard.unreduced()), None):
                    self._recorder.emit(Uncleared(name=name, where=frames.caller()))

    def _reduce(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.observing("FSDP's gradients", "reduction"):  # the call empties the list of gradients
            self._read_local(self._signature.bind(*args, **kwargs).arguments)
        return original(*args, **kwargs)

    def _read_local(self, given: dict[str, Any]) -> None:
        members = given["fsdp_params"]
        names = self._models.names_of([member.sharded_param for member in members])
        ranks = dtensor.ranks_of(members[0].mesh_info.mesh)
        self._reductions.journal_packing(ranks, names)
        # The script may choose another divisor than the number of ranks.
        factor = len(ranks) / (given["gradient_divide_factor"] or len(ranks))
        complete = given["all_reduce_grads"] or given["all_reduce_group"] is None
        sent = []
        for name, member, gradient in zip(names, members, given["unsharded_grads"], strict=True):
            if given["all_reduce_hook"] is not None:
                self._reductions.skip(name, "a hook of the script's changes them")
            elif member.sharded_param._post_accumulate_grad_hooks:
                self._reductions.skip(name, "a hook of the script's may use and clear them during backward")
            else:
                dtype: torch.dtype = given["reduce_dtype"] or gradient.dtype
                sent.append((name, gradient, _gathered_box(member), dtype))
        self._reductions.send(sent, factor, complete)

    def _finish_backward(self, original: Function, state: Any) -> None:
        """A pipeline schedule calls this itself. Only now has the current stream waited for FSDP's own."""
        original(state)
        with self._recorder.observing("FSDP's gradients", "gradient"):
            modules = (module for each in state._state_ctx.all_states for module in each._modules)
            reduced = all(
                group.reduce_grads and group.all_reduce_grads for each in modules for group in groups_of(each)
            )
            (self._deferring.discard if reduced else self._deferring.add)(state)
        if state._state_ctx.is_last_backward:
            with self._recorder.observing("FSDP's gradients", "reduction"):
                self._reductions.receive()


def groups_of(module: nn.Module) -> list[Any]:
    """The groups of parameters that FSDP gathers for this module."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None)  # older versions of torch have at most one
    return [group for group in ([state._fsdp_param_group] if groups is None else groups) if group]


def _is_unreduced(group_reference: weakref.ref[Any], member_reference: weakref.ref[Any]) -> bool:
    group, member = group_reference(), member_reference()
    if group is None or member is None or not member.sharded_param.requires_grad:
        return False
    return holds_unreduced(group, member)


def holds_unreduced(group: Any, member: Any) -> bool:
    """HSDP holds the result of its reduce-scatter back until it makes the all-reduce."""
    gathered = getattr(getattr(member, "_unsharded_param", None), "grad", None)
    return any(each is not None for each in (gathered, member.unsharded_accumulated_grad, group._partial_reduce_output))


def _sharded(member: weakref.ref[Any]) -> Tensor | None:
    return getattr(member(), "sharded_param", None)


def _gathered_box(member: Any) -> Box:
    """Under tensor parallelism, the gathered parameter is still a shard."""
    gathered = member.unsharded_param
    return dtensor.box_of(gathered) if dtensor.is_dtensor(gathered) else _whole(member.sharded_param.shape)
