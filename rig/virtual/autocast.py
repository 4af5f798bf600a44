"""``autocast("cuda")``.

Its switches are plain thread-local flags that work in every build, so they are left alone. Each call on GPU tensors
runs with the CPU's flags set to CUDA's; calls on CPU tensors are not affected.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from rig.virtual.state import note, thread

_BANNED = (torch.nn.functional.binary_cross_entropy, torch._C._nn.binary_cross_entropy)


@contextlib.contextmanager
def as_on_cuda(function: Any) -> Iterator[None]:
    enabled = torch.is_autocast_enabled("cuda")
    if enabled:
        note(
            'autocast("cuda")',
            "ran as the CPU's autocast, which keeps fewer operations (sum, softmax, layer_norm) in float32",
        )
        if thread.callers_autocast_dtype is torch.bfloat16 and torch.get_autocast_dtype("cuda") is torch.float16:
            note(
                "autocast dtype under DataParallel",
                "torch tells its replicas that autocast is on, but not the dtype, so they use float16, on real GPUs "
                "too; enter autocast inside forward to choose it",
            )
        if function in _BANNED:
            raise RuntimeError(
                "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
                "Use torch.nn.functional.binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss instead."
            )
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    _set_cpu_flags(enabled, torch.get_autocast_dtype("cuda"))
    # An LSTM picks oneDNN while it is still in float32, and most CPUs then lack that kernel in 16 bits.
    avoid_onednn = enabled and function is torch.lstm and torch._C._get_mkldnn_enabled()
    if avoid_onednn:
        torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        if avoid_onednn:
            torch._C._set_mkldnn_enabled(True)
        _set_cpu_flags(*before)


def _set_cpu_flags(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
