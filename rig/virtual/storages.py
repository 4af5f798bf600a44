"""Devices of storages, which is how ``torch.save``, ``torch.load``, pickle and process queues see tensors."""

from typing import Any

import torch
import torch.multiprocessing.reductions
from torch.storage import _StorageBase

from rig.patching import Function, Patches
from rig.virtual.modes import suspended
from rig.virtual.tags import CPU, device_name, parse_device, storage_tag, tag_storage


def _gpu_of(storage: Any) -> int | None:
    tag = storage_tag(getattr(storage, "_untyped_storage", storage))
    return None if tag == CPU else tag


def _move(storage: Any, device: int) -> Any:
    if _gpu_of(storage) == (None if device == CPU else device):
        return storage
    with suspended():
        copy = storage.clone()
    tag_storage(copy, device)
    return copy


def _to(original: Function, storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
    tag = parse_device(device)
    return original(storage, device=device, non_blocking=non_blocking) if tag is None else _move(storage, tag)


def _cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return storage.to(device="cuda" if device is None else device)


def _cpu(original: Function, storage: Any) -> Any:
    return _move(original(storage), CPU)


def _location_tag(original: Function, storage: Any) -> Any:
    gpu = _gpu_of(storage)
    return original(storage) if gpu is None else device_name(gpu)


def _reduce_storage(original: Function, storage: Any) -> Any:
    gpu = _gpu_of(storage)
    return original(storage) if gpu is None else (_rebuild_storage, (gpu, *original(storage)))


def _rebuild_storage(gpu: int, rebuild: Function, args: Any) -> Any:
    storage = rebuild(*args)
    tag_storage(storage, gpu)
    return storage


def install(patches: Patches) -> None:
    patches.wrap(_StorageBase, "to", _to)
    patches.wrap(_StorageBase, "cpu", _cpu)
    patches.replace(_StorageBase, "cuda", _cuda)
    patches.wrap(torch.serialization, "location_tag", _location_tag)
    patches.wrap(torch.multiprocessing.reductions, "reduce_storage", _reduce_storage)
