"""Notes the mixed precision that a stored recording leaves on, since a change of it is a difference."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rig.patching import Function, Patches
from rig.replay.script import sharding
from rig.store.traces import COMPILE

_TF32_EPSILON = 2.0**-10


def install(patches: Patches, precisions: dict[str, float], switched_off: Callable[[str], None]) -> None:
    def enter(original: Function, autocast: torch.autocast) -> Any:
        result = original(autocast)
        if torch.is_grad_enabled() and torch.is_autocast_enabled(autocast.device):
            dtype = torch.get_autocast_dtype(autocast.device)
            precisions[f"{str(dtype).removeprefix('torch.')} autocast"] = torch.finfo(dtype).eps
        return result

    def keeps_dtype(dtype: torch.dtype) -> bool:
        precisions[f"{str(dtype).removeprefix('torch.')} in FSDP"] = torch.finfo(dtype).eps
        return True

    def compiled(original: Function, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("disable"):
            switched_off(COMPILE)
        return original(*args, **kwargs)

    patches.wrap(torch.autocast, "__enter__", enter)
    sharding.on_mixed_precision(patches, keeps_dtype)
    patches.wrap(torch, "compile", compiled)


def tf32(tensors: Iterable[Tensor]) -> dict[str, float]:
    """Where a model with these tensors may use TF32. A convolution's weight has more than two dimensions."""
    dims = {each.dim() for each in tensors if isinstance(each, nn.Parameter) and each.is_cuda}
    cudnn: Any = torch.backends.cudnn  # its annotations lack `conv`
    used = {
        "TF32 products": dims and torch.backends.cuda.matmul.fp32_precision == "tf32",
        "TF32 convolutions": max(dims, default=0) > 2 and cudnn.conv.fp32_precision == "tf32",
    }
    return {name: _TF32_EPSILON for name, is_used in used.items() if is_used}
