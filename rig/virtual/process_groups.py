"""Creating process groups: gloo underneath, with a record of what was asked for."""

import datetime
import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rig.patching import Function, Patches
from rig.virtual import nccl
from rig.virtual.collectives import Group, groups
from rig.virtual.tags import adopt, location, parse_device


def _backends(backend: str) -> dict[str, str]:
    if ":" in backend:
        return dict(pair.strip().split(":", 1) for pair in backend.split(","))
    return {"cuda": "nccl"} if backend == "nccl" else {"cpu": backend, "cuda": backend}


def _create_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    # With no back end named, torch sets up only the accelerator's.
    asked = str(arguments["backend"]).lower().replace(dist.Backend.UNDEFINED, "nccl")
    backends = _backends(asked)
    if not set(backends.values()) <= {"gloo", "nccl"}:
        return original(*args, **kwargs)
    bound = arguments.get("device_id")
    if bound is not None and bound.type == "cuda" and bound.index is not None:
        parse_device(arguments.pop("device_id"))  # checks the index; torch would connect to the device at once
    if "nccl" in backends.values():
        arguments.pop("backend_options", None)
    group, store = original(**{**arguments, "backend": dist.Backend("gloo")})
    if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a marker
        groups[group.group_name] = Group(backends, store, arguments["group_rank"])
        group.bound_device_id = bound
        # get_backend reads these, and new_group inherits from them.
        c10d._world.pg_map[group] = (dist.Backend(asked), store)
        c10d._world.pg_backend_config[group] = ",".join(f"{kind}:{name}" for kind, name in backends.items())
    return group, store


def _split_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A DeviceMesh splits the default group if that is bound to a device. Gloo's groups are made anew instead."""
    given, world = inspect.signature(original).bind(*args, **kwargs).arguments, c10d._get_default_group()
    parent = given.get("parent_pg") or world
    if parent.group_name not in groups or not world.bound_device_id or not given.get("split_ranks"):
        return original(*args, **kwargs)
    members = dist.get_process_group_ranks(parent)
    made = [
        dist.new_group(
            [members[rank] for rank in split],
            given.get("timeout"),
            given.get("backend") or dist.get_backend(parent),
            use_local_synchronization=len(members) < world.size(),
            group_desc=given.get("group_desc"),
        )
        for split in given["split_ranks"]
    ]
    return next((group for group in made if isinstance(group, dist.ProcessGroup)), None)


def _reduce(name: str, original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Below this call, Python cannot read the factor of a PREMUL_SUM."""
    known = groups.get(group.group_name) if groups else None
    if known is not None and known.backends.get("cuda") == "nccl" and nccl.premultiplies(args):
        return nccl.multiply_and_sum(name, partial(original, group, **kwargs), group.rank(), *args)
    return original(group, *args, **kwargs)


def _device_types(original: Any, group: Any) -> Any:
    """Object collectives and distributed checkpoints choose their device by this."""
    known = groups.get(group.group_name) if groups else None
    return original.__get__(group) if known is None else [torch.device(kind) for kind in known.backends]


def _barrier(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    # A CUDA build would put the barrier's tensor on a real GPU.
    for options in (*args, *kwargs.values()):
        if isinstance(options, dist.BarrierOptions):
            options.device, options.device_ids = torch.device("cpu"), []
    return original(group, *args, **kwargs)


def _monitored_barrier(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    # Newer versions of torch ask the group itself for a CPU back end, and the gloo underneath has one.
    if (known := groups.get(group.group_name)) is not None and "cpu" not in known.backends:
        raise ValueError("monitored_barrier requires a group with a CPU-capable backend (e.g. GLOO).")
    return original(group, *args, **kwargs)


def _bucket_buffer(original: Callable[..., torch.Tensor], bucket: Any) -> torch.Tensor:
    # Under Join, a communication hook gets buckets to which no gradient was ever written.
    buffer = original(bucket)
    for parameter in bucket.parameters()[:1]:
        adopt(buffer, location(parameter))
    return buffer


def _check_hook(original: Function, *args: Any) -> None:
    with Patches() as patches:  # the bfloat16 hooks ask for a CUDA build
        patches.set(torch.version, "cuda", torch.version.cuda or "12.0")
        original(*args)


class _NcclOptions:
    """They tune speed alone, and are dropped as the group is made."""

    _timeout = None

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream, self.config = is_high_priority_stream, types.SimpleNamespace()


def _free_group_last(original: Function, ddp: Any, *args: Any, **kwargs: Any) -> None:
    """Attributes are freed in order. The reducer would free the group with the GIL held, and wait for gloo's threads.

    Those need the GIL to free a collective, which refers to the emulator's modes. The group's own handle releases it.
    """
    original(ddp, *args, **kwargs)
    vars(ddp)["process_group"] = vars(ddp).pop("process_group")


def install(patches: Patches) -> None:
    patches.callback(groups.clear)
    patches.wrap(c10d, "_new_process_group_helper", _create_group)
    patches.wrap(c10d, "split_group", _split_group)
    patches.replace(c10d, "_get_split_source", lambda group: None)
    for name in [name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(("allreduce", "reduce"))]:
        patches.wrap(dist.ProcessGroup, name, partial(_reduce, name))
    patches.set(dist.ProcessGroup, "_device_types", property(partial(_device_types, dist.ProcessGroup._device_types)))
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    patches.wrap(dist.ProcessGroup, "monitored_barrier", _monitored_barrier)
    patches.wrap(torch._C._distributed_c10d.GradBucket, "buffer", _bucket_buffer)
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "_check_comm_hook", _check_hook)
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _free_group_last)
    if not hasattr(dist, "ProcessGroupNCCL"):
        patches.set(dist, "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {"Options": _NcclOptions}), create=True)
    patches.replace(c10d, "is_nccl_available", lambda: True)
    patches.replace(torch.cuda.nccl, "version", lambda: (2, 27, 0))  # torch logs it with every failed collective
    patches.set(c10d, "default_pg_nccl_timeout", datetime.timedelta(minutes=10))
