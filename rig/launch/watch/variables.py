"""The environment variables of a script's ranks."""

import os
import re
import socket
import time
from collections.abc import Callable, Mapping

from rig.launch import environment
from rig.launch.outside import LaunchInfo
from rig.launch.slurm import allocation
from rig.store.folder import read_shared, write_atomically
from rig.store.run import StoredRun

_OF_A_LAUNCH = re.compile(
    r"(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
    r"|SLURM_(PROCID|LOCALID|NODEID|NPROCS|.*TASKS.*|.*NODES|.*NODELIST|STEP.*)"
)


def as_torchrun(base: Mapping[str, str], run_id: str, rank: int, ranks: int, port: int) -> dict[str, str]:
    """For one node, with all traffic on loopback."""
    own = environment.of_local_rank(run_id, rank, ranks)
    del own[environment.RANK_MARK], own["OMP_NUM_THREADS"]
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | ({"OMP_NUM_THREADS": "1"} if ranks > 1 else {})
    return {
        **defaults,
        **allocation.only_granted(),
        **base,
        **own,
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def of_extra_run(*, starts_ranks: bool, one_gpu: bool) -> dict[str, str]:
    """This environment. Only a script that starts its own ranks keeps the variables of a launch: its user set them."""
    kept = {name: value for name, value in os.environ.items() if starts_ranks or not _OF_A_LAUNCH.fullmatch(name)}
    kept |= allocation.only_granted()
    if one_gpu:
        kept["CUDA_VISIBLE_DEVICES"] = kept.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        kept |= {name: "1" for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE") if name in kept}
    return kept


def as_srun(rank: int, ranks: int) -> dict[str, str]:
    """For a script that reads its rank from Slurm's variables, on one node."""
    counts = dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"), str(ranks))
    node = {"SLURM_NODEID": "0", "SLURM_NNODES": "1", "SLURM_JOB_NUM_NODES": "1"}
    hosts = dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), "127.0.0.1")
    return {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), **counts, **node, **hosts}


def under_srun(
    launch: LaunchInfo, run: StoredRun, cancelled: Callable[[], bool]
) -> tuple[dict[str, str], socket.socket | None]:
    """torchrun's variables where srun has set none, and on rank 0 the socket for its store."""
    defaults = {
        **allocation.only_granted(),
        "RANK": str(launch.rank),
        "WORLD_SIZE": str(launch.ranks),
        "LOCAL_RANK": str(launch.gpu),
        "LOCAL_WORLD_SIZE": str(launch.local_ranks),
    }
    path, listener = run.folder.rendezvous(run.plan.attempt), None
    given_port = os.environ.get("MASTER_PORT")
    if launch.rank == 0:
        one_node = run.plan.nodes == 1 and "MASTER_ADDR" not in os.environ
        listener = None if given_port else listening("127.0.0.1" if one_node else "")
        port = listener.getsockname()[1] if listener else given_port
        write_atomically(path, f"{'127.0.0.1' if one_node else socket.gethostname()} {port}".encode())
    while not (address := read_shared(path)):
        if cancelled():
            raise RuntimeError("rank 0 did not start")
        time.sleep(0.05)
    defaults["MASTER_ADDR"], defaults["MASTER_PORT"] = address.decode().split()
    return defaults | dict(os.environ), listener


def listening(address: str) -> socket.socket:
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
