"""What an extra run changes in FSDP and in device meshes."""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rig.patching import Function, Patches

_POLICIES = {
    "torch.distributed.fsdp.api": "MixedPrecision",
    "torch.distributed.fsdp._fully_shard._fsdp_api": "MixedPrecisionPolicy",
}
_DTYPES = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")
_HALVES = (torch.float16, torch.bfloat16)


def on_mixed_precision(patches: Patches, keeps: Callable[[torch.dtype], bool]) -> None:
    """`keeps` gets each 16-bit dtype in a policy of FSDP's, and says whether it stays."""

    def initialise(original: Function, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        halves = {name: dtype for name in _DTYPES if (dtype := call.arguments.get(name)) in _HALVES}
        call.arguments.update({name: None for name, dtype in halves.items() if not keeps(dtype)})
        original(*call.args, **call.kwargs)

    def patch(module: ModuleType) -> None:
        patches.wrap(getattr(module, _POLICIES[module.__name__]), "__init__", initialise)

    for name in _POLICIES:
        patches.after_import(name, patch)


def on_clipping(patches: Patches, before: Callable[[Iterable[torch.Tensor]], None]) -> None:
    """FSDP1 clips with a method of its own."""

    def clip(original: Function, wrapper: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before(wrapper.parameters())
        return original(wrapper, *args, **kwargs)

    patches.after_import(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        lambda module: patches.wrap(module.FullyShardedDataParallel, "clip_grad_norm_", clip),
    )


def shrink_meshes(patches: Patches, note: Callable[[tuple[int, ...]], None]) -> None:
    """One process gets a mesh of one rank. `note` gets any other shape that it asks for."""
    patches.after_import(
        "torch.distributed.device_mesh", lambda module: patches.wrap(module, "init_device_mesh", partial(_mesh, note))
    )


def _mesh(note: Callable[[tuple[int, ...]], None], original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    if math.prod(shape := tuple(map(int, call.arguments["mesh_shape"]))) != 1:
        note(shape)
        call.arguments["mesh_shape"] = (1,) * len(shape)
    return original(*call.args, **call.kwargs)


def drop_gathered_weights(modules: Iterable[Any]) -> None:
    """After an evaluation, FSDP2's root keeps its gathered weights, and would not see that its shards were set."""
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()
