"""Collectives. They all run on gloo; a group that was asked for as NCCL refuses what NCCL refuses."""

import dataclasses
import os
import re
import socket
from typing import Any

import torch.distributed as dist
from torch._ops import OpOverload

from rig.virtual import nccl
from rig.virtual.state import NotEmulated, note, process
from rig.virtual.tags import CPU, adopt, on_gpu, tag_of, tensors_in

_GLOO_LIMIT = re.compile(r"does not support|not supported|unsupported|Cannot use|Invalid scalar type", re.IGNORECASE)
# What tells two ranks on one host that their cuda:0 is not the same GPU.
_SEPARATORS = ("CUDA_VISIBLE_DEVICES", "GROUP_RANK", "NODE_RANK", "SLURM_NODEID")


@dataclasses.dataclass
class Group:
    backends: dict[str, str]
    """The back end that the user chose for each device type."""
    store: Any
    rank: int
    claimed: set[int] = dataclasses.field(default_factory=set)


groups: dict[str, Group] = {}


def run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    name = op.overloadpacket.__name__
    if "barrier" in name:
        return op(*args, **kwargs)
    tensors = tensors_in(args)
    tags = [tag_of(tensor) for tensor in tensors]
    # C++ makes its own tensors, which have no tag, for the model's device.
    device = next((tag for tag in tags if tag is not None), None)
    group = _group_in(args)
    on_nccl = group is not None and device != CPU and group.backends.get("cuda") == "nccl"
    if group is not None:
        _check_device_types(group, tags)
        if on_nccl:
            nccl.check(name, args, tensors)
            if device is not None and device not in group.claimed and process.count > 1:
                _claim(group, device)
        elif on_gpu(device) and name.startswith(("send", "recv")):
            note("send and recv of GPU tensors on gloo", "worked here, but gloo takes only CPU tensors for them")
    try:
        replacement = nccl.replacement(name, args) if on_nccl else None
        result = replacement(*args) if replacement else op(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if on_nccl and _GLOO_LIMIT.search(str(error)):
            raise NotEmulated(f"virtual GPUs run NCCL on gloo, which cannot do this {name}: {error}") from error
        raise
    if device is not None:
        if op.namespace == "c10d" and on_gpu(device) and any(tensor.is_sparse for tensor in tensors):
            # Gloo's thread gives a sparse tensor new indices and values, which can be tagged only once it has.
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        for tensor in tensors_in([args, result]):
            adopt(tensor, device)
    return result


def _group_in(args: Any) -> Group | None:
    for value in args:
        if isinstance(value, str) and value in groups:
            return groups[value]
        if isinstance(value, dist.ProcessGroup):
            return groups.get(value.group_name)
        if nccl.is_boxed(value, "ProcessGroup"):
            return groups.get(dist.ProcessGroup.unbox(value).group_name)
    return None


def _check_device_types(group: Group, tags: list[int | None]) -> None:
    kinds = {"cpu" if tag == CPU else "cuda" for tag in tags if tag is not None}
    for kind in kinds - group.backends.keys():
        raise RuntimeError(f"No backend type associated with device type {kind}")
    if len(kinds) > 1:
        raise RuntimeError("Expected all tensors of a collective to be on one device type, but found cuda and cpu")


def _claim(group: Group, device: int) -> None:
    """NCCL wants a GPU for each rank. The store finds a clash without making any rank wait."""
    host = "/".join([socket.gethostname(), *(os.environ.get(name, "") for name in _SEPARATORS)])
    owner = int(group.store.compare_set(f"virtual-gpu/{host}/{device}", "", str(group.rank)))
    if owner != group.rank:
        raise dist.DistBackendError(
            "NCCL error: ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
            f"Duplicate GPU detected : rank {group.rank} and rank {owner} both on CUDA device cuda:{device}"
        )
    group.claimed.add(device)
