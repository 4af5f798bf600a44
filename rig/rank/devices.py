"""Real or virtual GPUs, and the process group that fits them."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from rig.config.schema import Config
from rig.errors import CannotStart, UsageError
from rig.rank.workload_spec import WorkloadSpec
from rig.training import torchrec
from rig.training.strategies import RankInfo

_SLURM_GPU_GRANTS = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


def choose_for(config: Config, needed: int) -> str:
    """`choose`, for a strategy. The CPU build of FBGEMM can use only virtual GPUs."""
    device = choose(config.device, needed)
    if config.strategy == "torchrec":
        torchrec.require()
        if device == "cuda" and not torchrec.has_gpu_kernels():
            if config.device == "cuda" or any(map(_granted, _SLURM_GPU_GRANTS)):
                raise UsageError("The installed FBGEMM has no GPU kernels. Install fbgemm-gpu, or set device=virtual.")
            return "virtual"
    return device


def choose(device: str, needed: int) -> str:
    """Resolve `device=auto`. This touches CUDA, so only a process that forks no ranks may call it."""
    if device in ("cpu", "virtual"):
        return device
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found >= needed:
        return "cuda"
    grant = next((f"{name}={value}" for name in _SLURM_GPU_GRANTS if (value := _granted(name))), None)
    if grant and not found:
        raise CannotStart(
            f"Slurm gave this job GPUs ({grant}), and torch {torch.__version__} finds none on {socket.gethostname()}. "
            "Check the driver and the build of torch, or ask for emulation with device=virtual."
        )
    if device == "auto" and not grant:
        return "virtual"
    fewer = f"world_size={found}, " if found else ""
    raise UsageError(f"device={device}: this run needs {needed} GPU(s) and finds {found}. Use {fewer}device=virtual.")


def _granted(name: str) -> str | None:
    """`0` is a count in one of these variables, and a GPU's index in the others."""
    value = os.environ.get(name)
    return None if (name, value) == ("SLURM_GPUS_ON_NODE", "0") else value


def of_rank(spec: WorkloadSpec) -> str:
    if spec.on_gpus:  # a task that Slurm binds to one GPU sees it as cuda:0
        return f"cuda:{spec.local_rank % torch.cuda.device_count()}"
    return f"cuda:{spec.rank}" if spec.virtual_gpus else "cpu"


def connect(rank_info: RankInfo, backend: str, store: Store, timeout: float) -> None:
    """Start the default process group, in place of any earlier one."""
    if dist.is_initialized():
        dist.destroy_process_group()
    # The supervisor must notice a stall before the group does.
    longer = timedelta(seconds=min(timeout * 2 + 1800, 1e8))
    store = PrefixStore(backend, store)
    dist.init_process_group(backend, store=store, rank=rank_info.rank, world_size=rank_info.ranks, timeout=longer)
