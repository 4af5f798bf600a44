"""Notes the range of each lookup's ids on a GPU, whose assert names no table and is raised by some later call."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.host_copies import SLOTS, HostCopies, can_copy
from rig.hooks.model_tensors import TABLES, is_readable
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.sparse.host import Array
from rig.store.events import OutOfRange

_PLAIN = tuple(table.forward for table in TABLES)


class Lookups:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models, self._copies = recorder, models, HostCopies()
        self._recent: deque[tuple[int, Array, str | None]] = deque(maxlen=SLOTS // 2)
        recorder.on_device_failure(self._journal)

    def note(self, table: nn.Module, inputs: tuple[Any, ...]) -> None:
        """A subclass's `forward`, or a hook of the table's own, may yet map the ids into range."""
        if not self._recorder.meter.deferred or type(table).forward not in _PLAIN or table._forward_pre_hooks:
            return
        with self._recorder.observing("the ids of a lookup", "gradient"):
            ids = inputs[0].get("input") if inputs and isinstance(inputs[0], dict) else next(iter(inputs), None)
            if can_copy() and isinstance(ids, Tensor) and _are_ids(ids):
                self._recent.append((_key(table), self._copies.add(torch.stack(torch.aminmax(ids))), frames.caller()))

    def _journal(self) -> None:
        with self._recorder.observing("the ids of a lookup", "gradient"):
            if event := next(self._out_of_range(), None):
                self._recorder.tell(event)

    def _out_of_range(self) -> Iterator[OutOfRange]:
        tables = {_key(named.table): named for named in self._models.model_tensors() if named.table is not None}
        for key, (low, high), where in self._recent.copy():
            if (named := tables.get(key)) and (low < 0 or high >= named.tensor.shape[0]):
                yield OutOfRange(name=named.name, id=int(low if low < 0 else high), rows=len(named.tensor), where=where)


def _key(table: nn.Module) -> int:
    """The same for a table and its DataParallel replicas, which share its hooks."""
    return id(table._forward_pre_hooks)


def _are_ids(ids: Tensor) -> bool:
    plain = is_readable(ids) and ids.layout is torch.strided
    return plain and ids.dtype in (torch.int32, torch.int64) and ids.numel() > 0
