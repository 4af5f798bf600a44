"""Switches off whatever makes a sample's result depend on chance, on its batch, or on low precision."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rig.patching import Function, Patches
from rig.replay.script import sharding
from rig.store.traces import LOSS_SCALING

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_LOSSY_HOOKS = ("compress_hook", "compress_wrapper_hook", "powerSGD_hook", "quantization_pertensor_hook")


def install(patches: Patches, note: Callable[..., None], *, keep_autocast: bool = False) -> None:
    """`note` gets the name of each thing that the script really uses, and its rate if it has one."""

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if p and training:
            note("dropout", p)
        return input

    def attention(original: Function, *args: Any, **kwargs: Any) -> Any:
        if p := kwargs.pop("dropout_p", 0) or (len(args) > 4 and args[4]):
            note("dropout", p)
        return original(*args[:4], *([0.0] if len(args) > 4 else []), *args[5:], **kwargs)

    def recurrent(original: Function, module: nn.RNNBase) -> Any:
        """Its kernels apply dropout themselves. Every forward pass begins with this method."""
        if module.dropout:
            note("dropout", module.dropout)
            module.dropout = 0.0
        return original(module)

    def batch_norm(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(F.batch_norm).bind(*args, **kwargs).arguments
        if given.get("training"):
            note("BatchNorm's batch statistics", given.get("momentum"))
        if given["running_mean"] is None:
            zeros = given["input"].new_zeros(given["input"].shape[1])
            given |= {"running_mean": zeros, "running_var": zeros + 1}
        return original(**given | {"training": False})

    def sync_batch_norm(module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        statistics = module.running_mean, module.running_var
        momentum = module.momentum or 0.0
        return F.batch_norm(input, *statistics, module.weight, module.bias, module.training, momentum, module.eps)

    def disabled(original: Function, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        if call.arguments.get("enabled", True):
            note(LOSS_SCALING if keep_autocast else "mixed precision")
        call.arguments["enabled"] = False
        original(*call.args, **call.kwargs)

    def keeps_dtype(dtype: torch.dtype) -> bool:
        note("mixed precision")
        return False

    def register_hook(original: Function, ddp: nn.Module, state: object, hook: Function) -> None:
        if getattr(hook, "__module__", "").startswith("torch.") and hook.__name__.endswith(_LOSSY_HOOKS):
            note("the compression of gradients")
        else:
            original(ddp, state, hook)

    for name in _DROPOUTS:
        patches.replace(F, name, dropout)
    patches.wrap(F, "scaled_dot_product_attention", attention)
    patches.wrap(nn.RNNBase, "_update_flat_weights", recurrent)
    patches.wrap(F, "batch_norm", batch_norm)
    patches.replace(nn.SyncBatchNorm, "forward", sync_batch_norm)
    if not keep_autocast:
        patches.wrap(torch.autocast, "__init__", disabled)
        sharding.on_mixed_precision(patches, keeps_dtype)
    patches.wrap(torch.amp.GradScaler, "__init__", disabled)
    patches.wrap(DistributedDataParallel, "register_comm_hook", register_hook)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # modules inside a compiled region cannot be recorded


def use_full_precision() -> None:
    """Called at each step, since the script may have allowed TF32 at any time."""
    if torch.cuda.is_initialized():
        torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
