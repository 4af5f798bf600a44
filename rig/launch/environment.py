"""A rank's environment."""

import os
import sys

import psutil

from rig.launch.slurm import allocation

RANK_MARK = "RIG_RUN_ID"


def gpus(device: str) -> dict[str, str]:
    """The variables that hide the GPUs of other Slurm jobs from a rank."""
    return {} if device in ("cpu", "virtual") else allocation.only_granted() | allocation.none_unless_granted()


def of_local_rank(run_id: str, rank: int, ranks: int) -> dict[str, str]:
    return of_rank(run_id, rank, ranks, rank, ranks, one_node=True)


def of_rank(run_id: str, rank: int, ranks: int, local_rank: int, local_ranks: int, *, one_node: bool) -> dict[str, str]:
    """The variables that torchrun would set, for code that reads them. On one node, all traffic stays on loopback."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // local_ranks))}
    if one_node:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {
        **{name: os.environ.get(name) or value for name, value in defaults.items()},
        RANK_MARK: run_id,
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(local_ranks),
    }
