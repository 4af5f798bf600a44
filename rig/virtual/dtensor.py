"""DTensor, on which FSDP2 and tensor parallelism are built. It is on the device of its local tensor."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from rig.patching import Function, Patches
from rig.virtual import generators
from rig.virtual.modes import covering, suspended
from rig.virtual.runtime import not_emulated

_PACKAGE = "torch.distributed.tensor"
_RING_ATTENTION = f"{_PACKAGE}.experimental._context_parallel._attention"
_DISPATCHING = ("dispatch", "_dispatch_get_local_results_slow_path", "_dispatch_fast_path_python_tail")


def _seeing_devices(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The dispatcher makes tensors on the mesh's GPU inside an operator, where the function mode is off."""
    return covering(functools.partial(original, *args, **kwargs))()


def _infer_shapes(original: Function, *args: Any, **kwargs: Any) -> Any:
    with suspended():  # it runs the operator on fake tensors
        return original(*args, **kwargs)


def _fake_operand(spec: Any) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.tensor_meta.dtype, device="cpu")


def _draw_shard(original: Function, tracker: Any, spec: Any, generator: Any = None) -> Any:
    return original(tracker, spec, generator and generators.as_given(generator))


def _cover_handlers(patches: Patches, handlers: dict[Any, Function]) -> None:
    for handler in set(handlers.values()):
        if getattr(module := sys.modules[handler.__module__], handler.__name__, None) is handler:
            patches.wrap(module, handler.__name__, _seeing_devices)


def _refuse_context_parallelism(patches: Patches, module: ModuleType) -> None:
    """It replaces CUDA's attention kernels with ring attention, and would leave the CPU's as they are."""
    patches.replace(
        module,
        "_enable_cp_dtensor_dispatcher",
        not_emulated("context parallelism, which needs CUDA's attention kernels"),
    )


def _patch(patches: Patches, package: ModuleType) -> None:
    dispatch = package._dispatch
    for name in _DISPATCHING:
        if hasattr(dispatch.OpDispatcher, name):
            patches.wrap(dispatch.OpDispatcher, name, _seeing_devices)
    _cover_handlers(patches, package.DTensor._op_dispatcher._custom_op_handlers)
    if draw := getattr(dispatch, "run_dtensor_rng_op", None):  # a higher-order operator, with a kernel in Python
        patches.set(dispatch, "run_dtensor_rng_op", draw.py_kernels[torch._C.DispatchKey.CUDA])
    patches.wrap(package._sharding_prop.ShardingPropagator, "_propagate_tensor_meta_non_cached", _infer_shapes)
    patches.replace(package._op_schema, "_rebuild_tensor_from_dtensor_meta", _fake_operand)
    patches.wrap(package._random.OffsetBasedRNGTracker, "_distribute_region", _draw_shard)
    patches.set(package._random, "_rng_tracker", None)  # it belongs to a device


def install(patches: Patches) -> None:
    patches.after_import(_PACKAGE, functools.partial(_patch, patches))
    patches.after_import(f"{_PACKAGE}.parallel.loss", lambda loss: _cover_handlers(patches, loss.customized_loss_ops))
    patches.after_import(_RING_ATTENTION, functools.partial(_refuse_context_parallelism, patches))
