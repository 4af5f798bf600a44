"""Makes a script that would use several devices or start several ranks use one."""

import inspect
import os
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from rig.hooks import frames
from rig.patching import Function, Patches
from rig.replay.script.spec import SEVERAL_RANKS

# By module: a function or a class, and its parameters that count ranks. A config file or a default can set them, so
# recompiling the script is not enough.
_DEVICES = ("devices", "num_nodes")
_LAUNCHERS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": ("_AcceleratorConnector", _DEVICES),
    "pytorch_lightning.trainer.connectors.accelerator_connector": ("_AcceleratorConnector", _DEVICES),
    "lightning.fabric.connector": ("_Connector", _DEVICES),
    "lightning_fabric.connector": ("_Connector", _DEVICES),
    "accelerate.launchers": ("debug_launcher", ("num_processes",)),
}


def install(patches: Patches) -> None:
    patches.wrap(nn.DataParallel, "__init__", _on_first_device)
    patches.wrap(torch.cuda, "device_count", _count_one)
    for name in _LAUNCHERS:
        patches.after_import(name, partial(_patch_launcher, patches))
    patches.wrap(torch.multiprocessing, "start_processes", _start_one)
    patches.wrap(dist, "init_process_group", _init_one)
    for name in ("send", "recv", "isend", "irecv"):
        patches.wrap(dist, name, _without_peer)
    patches.wrap(dist, "new_group", _group_of_one)


def _on_first_device(original: Function, wrapper: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    wrapper.device_ids = wrapper.device_ids[:1]


def _count_one(original: Function) -> int:
    """A script may scale its loss by the number of GPUs. torch itself needs the true count, to check an index."""
    callers = (
        frames.owner(each.f_code.co_filename) for each in frames.stack() if each.f_code.co_name != "device_count"
    )
    return int(original()) if next((each for each in callers if each != "rig"), None) == "torch" else min(1, original())


def _patch_launcher(patches: Patches, module: ModuleType) -> None:
    name, parameters = _LAUNCHERS[module.__name__]
    if launcher := vars(module).get(name):
        owner, name = (launcher, "__init__") if isinstance(launcher, type) else (module, name)
        patches.wrap(owner, name, partial(_with_one, parameters))


def _with_one(parameters: tuple[str, ...], original: Function, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.arguments.update(dict.fromkeys(parameters, 1))
    return original(*bound.args, **bound.kwargs)


def _start_one(original: Function, *args: Any, **kwargs: Any) -> Any:
    _require_one("nprocs", inspect.signature(original).bind(*args, **kwargs).arguments.get("nprocs", 1))
    return original(*args, **kwargs)


def _init_one(original: Function, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    size = given.get("world_size") or -1
    _require_one("world_size", size if size > 0 else int(os.environ.get("WORLD_SIZE", 1)))
    _require_one("rank", given.get("rank") or 0, most=0)
    return original(*args, **kwargs)


def _without_peer(original: Function, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    _require_no_peer([given.get(name) or 0 for name in ("dst", "src", "group_dst", "group_src")])
    return original(*args, **kwargs)


def _group_of_one(original: Function, *args: Any, **kwargs: Any) -> Any:
    _require_no_peer(inspect.signature(original).bind(*args, **kwargs).arguments.get("ranks") or [])
    return original(*args, **kwargs)


def _require_no_peer(ranks: Iterable[int]) -> None:
    if peer := max(ranks, default=0):
        raise RuntimeError(
            f"{SEVERAL_RANKS} ({frames.caller()} names rank {peer}). A script that is written for a fixed number of "
            "ranks has no reference; check it with `rig watch`"
        )


def _require_one(name: str, value: int, most: int = 1) -> None:
    """It would wait for peers that never start, or would be no reference."""
    if value > most:
        raise RuntimeError(
            f"{SEVERAL_RANKS} ({name}={value}); give it the script's arguments for one rank with --parity-args"
        )
