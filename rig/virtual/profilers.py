"""Profiling. A script that asks for it runs on, and only the CPU is recorded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.cuda.profiler
from torch.autograd import profiler

from rig.patching import Patches
from rig.virtual.runtime import replace_present
from rig.virtual.state import note


def _skip(*args: Any, **kwargs: Any) -> None:
    note("profiling", "records nothing of the GPUs")


def _on_the_cpu(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        _skip()
        kwargs |= {"use_device": None, "use_cpu": True}
    original(*args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(profiler.profile, "__init__", _on_the_cpu)
    replace_present(patches, profiler.emit_nvtx, dict.fromkeys(["__enter__", "__exit__"], _skip))
    replace_present(patches, torch.cuda.profiler, dict.fromkeys(["start", "stop"], _skip))
    replace_present(patches, torch.cuda.memory, dict.fromkeys(["_record_memory_history", "_dump_snapshot"], _skip))
