"""Recognises the torchrun or srun that started this process."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rig.errors import UsageError
from rig.journal.records import MAX_RANKS


@dataclass(frozen=True)
class Place:
    """This process's place in an outside launch."""

    launcher: str
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    launch: str
    """The same in all of the launch's processes. A later launch may have it too."""
    address: str = ""
    """MASTER_ADDR, which the nodes of one launch may spell differently."""
    agent: str | None = None
    """This node's torchrun, which outlives a restart."""
    own_gpus: bool = False
    """Slurm may hide the other tasks' GPUs from this one."""
    parent: int | None = None
    """Under torchrun, the process that started this one."""

    def is_orphaned(self) -> bool:
        """SIGKILL and SIGUSR1 end torchrun and leave its workers running."""
        return self.parent not in (None, os.getppid())


def find(variables: Mapping[str, str] = os.environ) -> Place | None:
    # RANK comes first: under `srun torchrun`, SLURM_PROCID counts agents.
    if {"RANK", "WORLD_SIZE"} <= variables.keys() and {"TORCHELASTIC_RUN_ID", "MASTER_ADDR"} & variables.keys():
        place = _under_torchrun(variables)
    # A batch shell has SLURM_PROCID too, and `srun --pty bash` is a step in which only one task runs the shell.
    elif {"SLURM_STEP_ID", "SLURM_PROCID"} <= variables.keys() and "SLURM_PTY_PORT" not in variables:
        place = _under_srun(variables)
        if place.ranks == 1:  # only a way onto a node: the rig starts its own ranks there
            return None
    else:
        return None
    if place.ranks > MAX_RANKS:
        raise UsageError(f"{place.launcher} started {place.ranks:,} ranks, and the rig follows at most {MAX_RANKS:,}.")
    if place.rank >= place.ranks:
        raise UsageError(f"the environment makes this process rank {place.rank} of only {place.ranks}.")
    return place


def _under_torchrun(variables: Mapping[str, str]) -> Place:
    rank, ranks = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    # LOG_DIR/attempt_K/LOCAL_RANK/error.json, where LOG_DIR is a fresh folder of the agent's.
    logs = Path(variables.get("TORCHELASTIC_ERROR_FILE", "")).parts[:-3]
    agent = f"{socket.gethostname()}:{Path(*logs) if logs else os.getppid()}"
    local_rank = _number(variables, "LOCAL_RANK", rank)
    return Place(
        "torchrun",
        rank,
        ranks,
        local_rank,
        _number(variables, "LOCAL_WORLD_SIZE", local_rank + 1 if "LOCAL_RANK" in variables else ranks),
        launch=" ".join(variables.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID")),
        address=variables.get("MASTER_ADDR", ""),
        agent=agent if "TORCHELASTIC_RUN_ID" in variables else None,
        parent=os.getppid() if "TORCHELASTIC_RUN_ID" in variables else None,
    )


def _under_srun(variables: Mapping[str, str]) -> Place:
    local_rank, node = _number(variables, "SLURM_LOCALID"), _number(variables, "SLURM_NODEID")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))  # 2(x3),1
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    bindings = (variables.get(name, "") for name in ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"))
    return Place(
        "srun",
        _number(variables, "SLURM_PROCID"),
        _number(variables, "SLURM_STEP_NUM_TASKS", _number(variables, "SLURM_NTASKS", 1)),
        local_rank,
        by_node[node] if node < len(by_node) else local_rank + 1,
        launch=" ".join(variables.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
        own_gpus=bool({"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & variables.keys()) or "gpu" in "".join(bindings),
    )


def _number(variables: Mapping[str, str], name: str, default: int = 0) -> int:
    text = variables.get(name, str(default))
    if not text.strip().isdecimal():
        raise UsageError(f"the environment's {name} must be a whole number, but is {text!r}.")
    return int(text)
