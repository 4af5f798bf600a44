"""Recognises the torchrun or srun that started this process."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from rig.errors import UsageError
from rig.launch.slurm import allocation
from rig.store.records import MAX_RANKS


@dataclass(frozen=True)
class LaunchInfo:
    """This process's rank in an outside launch."""

    launcher: str
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    launch: str
    """The same in all of the launch's processes. A later launch may have it too."""
    address: str = ""
    """MASTER_ADDR, which may differ in form between the nodes of one launch."""
    agent: str | None = None
    """This node's torchrun, which outlives a restart."""
    bound_gpu: int | None = None
    """If the launcher hides some of the node's GPUs from this process: the index of its own among the rest."""
    parent: int | None = None
    """Under torchrun, the process that started this one."""

    @property
    def gpu(self) -> int:
        """The index of this process's GPU among those that it sees."""
        return self.local_rank if self.bound_gpu is None else self.bound_gpu

    @property
    def gpus_needed(self) -> int:
        """How many GPUs this process must see for each rank of its node to have one."""
        return self.local_ranks if self.bound_gpu is None else 1

    def is_orphaned(self) -> bool:
        """SIGKILL and SIGUSR1 end torchrun and leave its workers running."""
        return self.parent not in (None, os.getppid())


def find(variables: Mapping[str, str] = os.environ) -> LaunchInfo | None:
    # RANK comes first: under `srun torchrun`, SLURM_PROCID counts agents.
    if {"RANK", "WORLD_SIZE"} <= variables.keys() and ("TORCHELASTIC_RUN_ID" in variables or _set_by_hand(variables)):
        place = _under_torchrun(variables)
    elif _is_srun_task(variables):
        place = _under_srun(variables)
        if place.ranks == 1:  # srun is only used to reach a node, where the rig starts its own ranks
            return None
    else:
        return None
    if place.ranks > MAX_RANKS:
        raise UsageError(f"{place.launcher} started {place.ranks:,} ranks, and the rig follows at most {MAX_RANKS:,}.")
    if place.rank >= place.ranks:
        raise UsageError(f"the environment makes this process rank {place.rank} of only {place.ranks}.")
    return place


def _set_by_hand(variables: Mapping[str, str]) -> bool:
    """Whether torchrun's variables describe a launch of their own. A container's hook may only repeat Slurm's."""
    if "MASTER_ADDR" not in variables or variables["WORLD_SIZE"] == "1":
        return False
    of_slurm = variables.get("SLURM_PROCID"), variables.get("SLURM_STEP_NUM_TASKS")
    return (variables["RANK"], variables["WORLD_SIZE"]) != of_slurm or not _is_srun_task(variables)


def _is_srun_task(variables: Mapping[str, str]) -> bool:
    """False in a batch shell, and for a command typed into `srun --pty bash`, whose other tasks have ended."""
    if not {"SLURM_STEP_ID", "SLURM_PROCID"} <= variables.keys():
        return False
    if "SLURM_PTY_PORT" not in variables:
        return True
    # An interactive shell passes that variable on to every srun, but only its own task has a terminal.
    try:
        task = psutil.Process(int(variables["SLURM_TASK_PID"]))
        return task.pid == os.getpid() or task.terminal() is None
    except (KeyError, ValueError, psutil.Error):
        return False


def _under_torchrun(variables: Mapping[str, str]) -> LaunchInfo:
    rank, ranks = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    # LOG_DIR/attempt_K/LOCAL_RANK/error.json, where LOG_DIR is a fresh folder of the agent's.
    logs = Path(variables.get("TORCHELASTIC_ERROR_FILE", "")).parts[:-3]
    agent = f"{socket.gethostname()}:{Path(*logs) if logs else os.getppid()}"
    local_rank = _number(variables, "LOCAL_RANK", rank)
    local_ranks = _number(variables, "LOCAL_WORLD_SIZE", local_rank + 1 if "LOCAL_RANK" in variables else ranks)
    return LaunchInfo(
        "torchrun",
        rank,
        ranks,
        local_rank,
        local_ranks,
        launch=" ".join(variables.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID")),
        address=variables.get("MASTER_ADDR", ""),
        agent=agent if "TORCHELASTIC_RUN_ID" in variables else None,
        bound_gpu=0 if _has_own_gpu(variables, local_rank, local_ranks) else None,
        parent=os.getppid() if "TORCHELASTIC_RUN_ID" in variables else None,
    )


def _has_own_gpu(variables: Mapping[str, str], local_rank: int, local_ranks: int) -> bool:
    """--virtual-local-rank shows each worker one of torchrun's GPUs, and sets no variable that says so."""
    own = allocation.visible(variables)
    if own is None or len(own) != 1 or local_rank >= local_ranks or "TORCHELASTIC_RUN_ID" not in variables:
        return False
    try:
        above = (process.environ() for process in psutil.Process().parents())  # a wrapper may come before torchrun
        offered = allocation.visible(next((each for each in above if "LOCAL_WORLD_SIZE" not in each), {}))
    except psutil.Error:
        return False
    if offered is None:
        offered = [str(index) for index in range(local_ranks)]
    # That option makes every LOCAL_RANK 0. A wrapper that does the same by hand keeps it.
    return len(offered) >= local_ranks and (local_rank == 0 or own == [offered[local_rank]])


def _under_srun(variables: Mapping[str, str]) -> LaunchInfo:
    local_rank, node = _number(variables, "SLURM_LOCALID"), _number(variables, "SLURM_NODEID")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))  # 2(x3),1
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    local_ranks = by_node[node] if node < len(by_node) else local_rank + 1
    return LaunchInfo(
        "srun",
        _number(variables, "SLURM_PROCID"),
        _number(variables, "SLURM_STEP_NUM_TASKS", _number(variables, "SLURM_NTASKS", 1)),
        local_rank,
        local_ranks,
        launch=" ".join(variables.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
        bound_gpu=_bound_gpu(variables, local_rank, local_ranks),
    )


def _bound_gpu(variables: Mapping[str, str], local_rank: int, local_ranks: int) -> int | None:
    """By the GPUs that a task sees. Slurm exports the binding options as typed, or not at all."""
    seen = len(allocation.visible(variables) or [])
    # SLURM_GPUS_ON_NODE is new in 21.08.
    on_node = _number(variables, "SLURM_GPUS_ON_NODE", local_ranks if "SLURM_STEP_GPUS" in variables else 0)
    if not 0 < seen < on_node:
        return None
    return 0 if seen * local_ranks <= on_node else local_rank % seen  # --gpu-bind=closest gives several tasks one set


def _number(variables: Mapping[str, str], name: str, default: int = 0) -> int:
    text = variables.get(name, str(default))
    if not text.strip().isdecimal():
        raise UsageError(f"the environment's {name} must be a whole number, but is {text!r}.")
    return int(text)
