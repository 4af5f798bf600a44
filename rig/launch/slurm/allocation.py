"""Hides other jobs' GPUs from the ranks, if Slurm has not done so.

Slurm names a task's GPUs in CUDA_VISIBLE_DEVICES. It sets nothing for a job without GPUs, and before 23.11 it unsets
the variable for a node's tasks under --gpu-bind=none. Unless the cluster has ConstrainDevices=yes, such a task can use
every GPU of its node.
"""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from functools import cache

from rig.errors import CannotStart
from rig.launch.slurm import commands

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible(variables: Mapping[str, str]) -> list[str] | None:
    """The GPUs that the environment limits a process to. None if it sets no limit."""
    listed = variables.get(_VISIBLE, variables.get("ROCR_VISIBLE_DEVICES"))
    return None if listed is None else [each.strip() for each in listed.split(",") if each.strip()]


def only_granted() -> dict[str, str]:
    """The variable that limits a child to its job's GPUs, if the job has some and this process can reach others."""
    if not _in_job_without_limit() or not (granted := _number("SLURM_GPUS_ON_NODE")):
        return {}
    found = _count_reachable()
    if 0 < found <= granted:  # a cgroup or a container hides the rest, and numbers these from 0
        return {}
    if indices := os.environ.get("SLURM_STEP_GPUS") or _granted_indices():
        return {_VISIBLE: indices}
    if found:
        raise CannotStart(
            f"Slurm gave this job {granted} of the {found} GPUs on {socket.gethostname()}, and neither {_VISIBLE} nor "
            "`scontrol show job` says which. Have Slurm name them: use --gpu-bind=per_task:1 in place of "
            "--gpu-bind=none, or with launcher=slurm set slurm.options.gpu-bind=per_task:1."
        )
    return {}


def none_unless_granted() -> dict[str, str]:
    """The variable that hides all GPUs from a job that has none, on a node whose GPUs Slurm may give to others."""
    if not _in_job_without_limit() or _number("SLURM_GPUS_ON_NODE"):
        return {}
    node = commands.show("node", os.environ["SLURMD_NODENAME"])
    cpus = min(map(int, re.findall(r"\bCPU(?:Tot|Efctv)=(\d+)", node)), default=0)
    shared = _number("SLURM_CPUS_ON_NODE") < cpus
    return {_VISIBLE: ""} if shared and re.search(r"\bGres=(\S+,)?gpu\b", node) else {}


def _in_job_without_limit() -> bool:
    """salloc's shell on a login node has a job's id too, but no node name."""
    return {"SLURM_JOB_ID", "SLURMD_NODENAME"} <= os.environ.keys() and visible(os.environ) is None


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


@cache
def _count_reachable() -> int:
    """In another process, since CUDA reads its variable only once and does not survive a fork."""
    program = "import torch; print(torch.cuda.device_count())"
    done = subprocess.run(
        [sys.executable, "-P", "-c", program], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if not (counts := re.findall(r"^\d+$", done.stdout, re.MULTILINE)):
        last = done.stderr.strip().rpartition("\n")[2]
        raise CannotStart(f"The process that counted this node's GPUs ended with status {done.returncode}. {last}")
    return int(counts[-1])


def _granted_indices() -> str:
    """SLURM_JOB_GPUS is of no use: on every node it lists the GPUs of the job's first node."""
    job = os.environ["SLURM_JOB_ID"]
    # An array's last task has the array's id, for which scontrol shows every task.
    records = re.split(r"^(?=JobId=)", commands.show("job", job), flags=re.MULTILINE)
    record = next((each for each in records if each.startswith(f"JobId={job} ")), "")
    for nodes, resources in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S+)", record, re.MULTILINE):
        if os.environ["SLURMD_NODENAME"] in commands.show("hostnames", nodes).split():
            listed = ",".join(re.findall(r"(?:^|,)gpu\b[^(,]*\(IDX:([\d,-]+)\)", resources))  # gpu:a100:3(IDX:0,2-3)
            spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
            indices = {index for first, last in spans for index in range(int(first), int(last or first) + 1)}
            return ",".join(map(str, sorted(indices)))
    return ""
