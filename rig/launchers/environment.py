"""A rank's environment."""

import os
import sys

import psutil

RANK_MARK = "RIG_RUN_ID"


def of_local_rank(run_id: str, rank: int, ranks: int) -> dict[str, str]:
    """The variables that torchrun would set, for code that reads them. All traffic stays on loopback."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
    }
    return {
        **{name: os.environ.get(name) or value for name, value in defaults.items()},
        RANK_MARK: run_id,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
