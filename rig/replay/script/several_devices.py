"""Notices whether a script could run on several devices, even if this run has only one."""

import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rig.hooks import frames
from rig.patching import Function, Patches

_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"}


def install(patches: Patches, notice: Callable[[], None]) -> None:
    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        owners = (frames.owner(frame.f_code.co_filename) for frame in frames.stack())
        if next((each for each in islice(owners, 12) if each in ("user", "library", "torch")), None) != "torch":
            notice()
        return original(*args, **kwargs)

    def read(original: Function, environment: Any, key: Any) -> Any:
        return call(original, environment, key) if key in _VARIABLES else original(environment, key)

    def build(original: Function, *args: Any, **kwargs: Any) -> Any:
        notice()
        return original(*args, **kwargs)

    patches.wrap(type(os.environ), "__getitem__", read)
    patches.wrap(torch.cuda, "device_count", call)
    patches.wrap(nn.DataParallel, "__init__", build)
    patches.wrap(dist, "init_process_group", build)
