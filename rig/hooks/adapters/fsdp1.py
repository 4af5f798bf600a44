"""`FullyShardedDataParallel`: the members of each flat parameter, and their gradients around the reduction."""

import sys
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, compress
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rig.containers import is_instance
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.collectives import ranks_in
from rig.hooks.model_tensors import coarsest
from rig.hooks.recorder import around
from rig.hooks.shard_reductions import ShardReductions, journal_slicing
from rig.hooks.shards import Claim, Shard
from rig.patching import Function, Patches
from rig.sparse.boxes import Box

_WRAPPER = "torch.distributed.fsdp.fully_sharded_data_parallel"
_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_GRADIENTS = "FSDP's gradients", "reduction"
# By flat parameter's handle. The final weights may be read after the script has destroyed its process groups.
_ranks: weakref.WeakKeyDictionary[Any, tuple[tuple[int, ...], tuple[int, ...]]] = weakref.WeakKeyDictionary()


class FSDP1Adapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reductions = ShardReductions(self._recorder, self._models, "FSDP")
        # By flat parameter's handle: the inventory that its members' names are from, and those names.
        self._names: weakref.WeakKeyDictionary[Any, tuple[int, list[str]]] = weakref.WeakKeyDictionary()

    @staticmethod
    def claims(module: nn.Module) -> Iterator[Claim]:
        """Only the wrapper knows the layout. Without `use_orig_params`, the members are parts of one parameter."""
        if (handle := _handle_of(module)) is None:
            return
        if handle not in _ranks:
            _ranks[handle] = _ranks_of(module)
        flat, (ranks, replicas) = handle.flat_param, _ranks[handle]
        yield Claim(module.module, "_flat_param", None)  # type: ignore[arg-type]
        for index, (places, start) in enumerate(zip(_places(flat), _starts(flat), strict=True)):
            info, shape = flat._shard_param_infos[index], flat._shapes[index]
            first = info.intra_param_start_idx or 0
            box = Box.of_flattened(shape, first, first + (info.numel_in_shard or 0))
            if handle._use_orig_params:
                local = partial(_of_member, box)
            else:
                local = partial(_of_flat, box, flat._sharded_size, info.offset_in_shard or 0, start + first)
            parameter = partial(_parameter, weakref.ref(handle), index)
            shard = Shard(by="FSDP", box=box, ranks=ranks, replicas=replicas, parameter=parameter, local=local)
            yield from (Claim(owner, key, shard) for owner, key in places)

    def install(self, patches: Patches) -> None:
        patches.after_import(_WRAPPER, partial(self._patch, patches))

    def _patch(self, patches: Patches, module: ModuleType) -> None:
        with self._recorder.observing(*_GRADIENTS):
            around(patches, module.FullyShardedDataParallel, "__init__", self._wrap)
            around(patches, sys.modules[_RUNTIME], "_post_backward_final_callback", self._finish_backward)
            around(patches, sys.modules[_RUNTIME], "_post_backward_hook", self._reduce)
            around(patches, sys.modules[_RUNTIME].FlatParamHandle, "shard", self._slice)

    def _slice(self, original: Function, handle: Any) -> None:
        with self._recorder.observing("FSDP's parameters", "step"):
            ranks = ranks_in(handle.process_group)
            journal_slicing(self._recorder, [handle.flat_param], ranks)
        original(handle)

    def _wrap(self, original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        with self._recorder.observing("FSDP's parameters", "step"):
            if self._models.is_root(wrapper.module):  # it was in use before it was wrapped
                self._models.adopt(wrapper)

    def _reduce(self, original: Function, state: Any, handle: Any, *args: Any) -> Any:
        """The reduction itself runs on a stream of FSDP's."""
        with self._recorder.observing(*_GRADIENTS):
            if state._sync_gradients and handle.flat_param.grad is not None and _handle_of(state) is handle:
                self._read_local(state, handle)
        return original(state, handle, *args)

    def _read_local(self, state: Any, handle: Any) -> None:
        flat, names = handle.flat_param, self._names_of(state, handle)
        self._reductions.journal_packing(ranks_in(state.process_group), names)
        dtype = coarsest(handle._reduce_dtype, flat.grad.dtype)
        # Under NO_SHARD there is none, and the earlier passes are in what is sent.
        saved, sent = getattr(flat, "_saved_grad_shard", None), []
        for index, (name, start, shape) in enumerate(zip(names, _starts(flat), flat._shapes, strict=True)):
            if state._comm_hook is not None:
                self._reductions.skip(name, "a hook of the script's changes them")
            elif handle._has_optim_in_backward:
                self._reductions.skip(name, "an optimizer uses and clears them during backward")
            elif not handle._use_orig_params or flat._params[index].requires_grad:
                info = flat._shard_param_infos[index]
                held = saved is not None and info.in_shard
                earlier = saved.narrow(0, info.offset_in_shard, info.numel_in_shard) if held else None  # type: ignore[union-attr]
                self._reductions.begin(name, earlier, anew=not handle.uses_sharded_strategy)
                gradient = flat.grad.narrow(0, start, shape.numel()).view(shape)
                sent.append((name, gradient, Box.whole(shape), dtype))
        self._reductions.send(sent, 1.0, complete=True)

    def _names_of(self, state: Any, handle: Any) -> list[str]:
        if self._names.get(handle, (None,))[0] != self._models.inventories:
            self._models.adopt(state)
            self._models.journal(self._models.model_tensors())
            known = {(id(module), name.rpartition(".")[2]): name for name, module in self._models.owners()}
            keys = [[(id(owner), key) for owner, key in places] for places in _places(handle.flat_param)]
            self._names[handle] = self._models.inventories, [next(filter(None, map(known.get, each))) for each in keys]
        return self._names[handle][1]

    def _finish_backward(self, original: Function, *args: Any) -> None:
        """Only now has the current stream waited for FSDP's own."""
        original(*args)
        with self._recorder.observing(*_GRADIENTS):
            self._reductions.receive()


def _handle_of(module: nn.Module) -> Any:
    """None for the flattened shards of tensor-parallel layers, which are no range of the whole parameter."""
    if not is_instance(module, f"{_WRAPPER}.FullyShardedDataParallel"):
        return None
    if (handle := vars(module).get("_handle")) is None:
        return None
    return handle if all(each is None for each in handle.flat_param._param_extensions) else None


def _ranks_of(wrapper: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """All of the wrapper's, and the replicas of this one."""
    own, group = dist.get_rank(), ranks_in(wrapper.process_group)
    if not wrapper._handle.uses_sharded_strategy:
        return group, group
    if (across := vars(wrapper).get("_inter_node_pg")) is None:
        return group, (own,)
    replicas = ranks_in(across)
    if len(group) * len(replicas) == dist.get_world_size():
        return tuple(range(dist.get_world_size())), replicas
    # A rank knows only its own row and column of the mesh.
    return tuple(sorted(replica + each - own for replica in replicas for each in group)), replicas


def _places(flat: Any) -> list[list[tuple[nn.Module, str]]]:
    """For each member, the modules and attributes that hold it."""
    places = {(id(each.module), each.param_name): [(each.module, each.param_name)] for each in flat._param_infos}
    for tied in flat._shared_param_infos:
        places[id(tied.prim_module), tied.prim_param_name].append((tied.module, tied.param_name))
    return list(places.values())


def _starts(flat: Any) -> list[int]:
    """Of the members, in the whole flat parameter."""
    return list(compress(accumulate(flat._numels_with_padding, initial=0), (not p for p in flat._is_padding_mask)))


def _parameter(reference: weakref.ref[Any], index: int) -> Tensor | None:
    if (handle := reference()) is None:
        return None
    parameter: Tensor = handle.flat_param._params[index] if handle._use_orig_params else handle.flat_param
    return parameter


def _of_member(box: Box, tensor: Tensor) -> Tensor:
    """It is whole under NO_SHARD and `summon_full_params`, and so is its gradient under `no_sync`."""
    if tensor.shape != box.shape or not box.shape:
        return tensor
    in_memory_order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)  # as FSDP flattens it
    return box.take(tensor.detach().permute(in_memory_order))


def _of_flat(box: Box, sharded: torch.Size, in_shard: int, in_whole: int, tensor: Tensor) -> Tensor:
    if tensor.dim() != 1 or len(tensor) < sharded[0]:  # a step count, or other state that is not for each value
        return tensor
    return tensor.detach().narrow(0, in_shard if tensor.shape == sharded else in_whole, box.numel)
