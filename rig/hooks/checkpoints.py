"""`torch.distributed.checkpoint`: sketches the tensors that a rank saves or has loaded, over their global indices."""

import inspect
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rig.hooks import frames
from rig.hooks.adapters import dtensor
from rig.hooks.collectives import ranks_in
from rig.hooks.recorder import Recorder, around
from rig.hooks.restores import Live, RestoreHooks, is_plain, value_of
from rig.patching import Function, Patches
from rig.sparse.boxes import Box
from rig.store.events import Checkpoint, Value
from rig.store.names import is_optimizer_state

_PACKAGE = "torch.distributed.checkpoint"
_WHAT = "distributed checkpoints"
_RATE = re.compile(r"(^|\.)param_groups\..*\.lr$")


class CheckpointHooks:
    def __init__(self, recorder: Recorder, restores: RestoreHooks) -> None:
        self._recorder, self._restores = recorder, restores
        self._call = threading.local()  # `saving` has the arguments of a save, and `plans` what a load has planned

    def install(self, patches: Patches) -> None:
        patches.after_import(_PACKAGE, partial(self._patch, patches))

    def _patch(self, patches: Patches, package: ModuleType) -> None:
        with self._recorder.observing(_WHAT, "step"):
            saver, loader = (sys.modules[f"{_PACKAGE}.state_dict_{name}"] for name in ("saver", "loader"))
            around(patches, saver, "save", self._save)
            around(patches, saver, "async_save", self._save)
            around(patches, saver, "_stateful_to_state_dict", self._collect)
            self._load_signature = inspect.signature(loader._load_state_dict)
            around(patches, loader, "_load_state_dict", self._load)
            around(patches, sys.modules[f"{_PACKAGE}.default_planner"], "create_default_local_load_plan", self._plan)

    def _save(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """`async_save` calls `save` again, with a copy, on another thread or in another process."""
        again = any("/checkpoint/_async_" in frame.f_code.co_filename for frame in frames.stack())
        self._call.saving = None if again else kwargs
        try:
            return original(*args, **kwargs)
        finally:
            self._call.saving = None

    def _collect(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        if (given := getattr(self._call, "saving", None)) is not None:
            with self._recorder.observing(_WHAT, "step"):
                event = self._describe("saved", _flatten(state), given, given.get("storage_writer"))[0]
                event.with_state = self._restores.parameter_with_state()
                self._recorder.emit(event)
        return state

    def _plan(self, original: Function, state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if (plans := getattr(self._call, "plans", None)) is not None:
            plans.append((dict(state_dict), metadata.state_dict_metadata))
        return original(state_dict, metadata, *args, **kwargs)

    def _load(self, original: Function, state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
        """A load into an empty dict takes all that the checkpoint has, as in a conversion to another format."""
        plans = self._call.plans = list[tuple[dict[str, Any], dict[str, Any]]]()
        try:
            original(state_dict, storage_reader, *args, **kwargs)
        finally:
            self._call.plans = None
        with self._recorder.observing(_WHAT, "step"):
            given = self._load_signature.bind(state_dict, storage_reader, *args, **kwargs).arguments
            if type(given.get("planner")).__name__ == "_EmptyStateDictLoadPlanner":
                return
            if plans:
                self._journal_load(*plans[-1], _flatten(state_dict), given, storage_reader)
            else:
                self._recorder.unchecked("step", "what a checkpoint restores", "the script plans the load itself")

    def _journal_load(
        self, asked: dict[str, Any], stored: dict[str, Any], now: dict[str, Any], given: dict[str, Any], reader: Any
    ) -> None:
        event, in_place = self._describe("loaded", {k: each for k, each in asked.items() if k in stored}, given, reader)
        event.optimizer = _has_optimizer(asked)
        event.absent = {key: _shape(each) for key, each in asked.items() if key not in stored}
        event.unread = {k: tuple(each.size) for k, each in stored.items() if k not in asked and hasattr(each, "size")}
        rates = ((each, now.get(key)) for key, each in asked.items() if _RATE.search(key))
        event.rates = list({(a, b): None for a, b in rates if isinstance(a, float) and isinstance(b, float) and a != b})
        copies = any(each.name is None and is_optimizer_state(each.key) for each in event.values)
        self._restores.checkpoint_read(in_place, copies)
        self._recorder.emit(event)

    def _describe(
        self, how: Any, tensors: dict[str, Any], given: Mapping[str, Any], storage: Any
    ) -> tuple[Checkpoint, Live]:
        """With the weights and optimizer state whose very memory is among the tensors."""
        live, in_place, values = self._restores.live(), {}, list[Value]()
        places = {_place(local): key for key, each in live.items() if is_plain(local := dtensor.local(each))}
        for key, tensor in tensors.items():
            for local, box in self._parts(tensor):
                name, state = (found := places.get(_place(local)) if local.numel() else None) or (None, "")
                values.append(value_of(self._recorder, local, box, key=key, name=name, state=state))
                if found:
                    in_place[found] = live[found]
        event = Checkpoint(how=how, values=values, optimizer=_has_optimizer(tensors), where=frames.caller())
        if (planner := given.get("planner")) is None or type(planner).__module__ == f"{_PACKAGE}.default_planner":
            path = given.get("checkpoint_id") or getattr(storage, "checkpoint_id", None)
            event.path = os.path.abspath(path) if isinstance(path, str | os.PathLike) else None  # noqa: PTH100
            if dist.is_initialized() and not given.get("no_dist") and given.get("use_collectives", True):
                event.ranks = ranks_in(given.get("process_group"))
        else:
            self._recorder.unchecked("step", "what a checkpoint stores", "the script's planner may change it")
        return event, in_place

    def _parts(self, tensor: Any) -> Iterator[tuple[Tensor, Box]]:
        if hasattr(type(tensor), "local_shards"):  # a ShardedTensor
            for each in (each for each in tensor.local_shards() if is_plain(each.tensor)):
                yield each.tensor, Box.at(tensor.size(), each.metadata.shard_offsets, each.metadata.shard_sizes)
        elif dtensor.is_dtensor(tensor):
            local, box = dtensor.local(tensor), dtensor.box_of(tensor)
            if tensor.dim() and is_plain(local) and local.numel() == box.numel:
                yield local, box
        elif isinstance(tensor, Tensor) and is_plain(tensor) and tensor.dim():
            yield tensor, Box.whole(tensor.shape)


def _flatten(state: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = sys.modules[f"{_PACKAGE}._nested_dict"].flatten_state_dict(state)[0]
    return flat


def _has_optimizer(keys: Mapping[str, Any]) -> bool:
    return any("param_groups" in key.split(".") for key in keys)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.size()) if isinstance(value, Tensor) else ()


def _place(tensor: Tensor) -> tuple[object, int, int]:
    return tensor.device, tensor.data_ptr(), tensor.numel()
