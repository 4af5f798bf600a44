"""Sharding by hand, as in DLRM and Megatron: records what the script's own collectives show."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
import torch.distributed as dist
from msgspec import structs
from torch import Tensor

from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.collectives import Call, Collectives, Ranks, running_node
from rig.hooks.exchanges import ExchangeHooks
from rig.hooks.meter import is_only_rank
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.regions import Inside, Regions, sends_gradient
from rig.patching import Patches
from rig.store.events import Followed, HandShards, ModelParallel, Shared, Sketch, SumGradient

_WHAT = "the script's own collectives"
_FIRST_UPDATES = 4
_MOST_SPANS = 4096  # of one storage
_SPREADS = ("all_gather", "all_to_all", "broadcast")
_SUM = "rig.sum"  # a key of a node's metadata


class ByHandAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._regions = Regions(self._models.trainables)
        self._exchanges = ExchangeHooks(self._recorder, self._regions)
        self._guard = partial(self._recorder.observing, _WHAT, "step")
        # By storage: the bytes that were all-reduced or broadcast, and among which ranks.
        self._spans: weakref.WeakKeyDictionary[Any, set[tuple[int, int, Ranks]]] = weakref.WeakKeyDictionary()
        self._shared: dict[tuple[Literal["gradient", "weights"], Ranks], set[str]] = defaultdict(set)
        self.after_collective += [self._regions.note, self._exchanges.note, self._note]
        self._collectives = Collectives(self.after_collective, self._guard)
        self._spread_inputs: set[Ranks] = set()  # the groups in which the model itself passes its inputs around
        self._buckets: set[tuple[Ranks, int]] = set()  # the sizes of what was all-reduced between backward and update
        self._journaled = Followed()
        self._neighbours: set[int] = set()
        self._entered: list[bool] = []
        self._inventory, self._updates, self._walks = -1, 0, -1

    def install(self, patches: Patches) -> None:
        self._exchanges.install(patches)
        self._collectives.install(patches)

    def enter_graph(self, roots: Sequence[object]) -> None:
        self._entered.append(False)
        if not is_only_rank():
            with self._guard():
                if self._inventory != self._models.inventories:
                    self._start_anew()
                self._regions.enter(roots)
                self._entered[-1] = True

    def leave_graph(self, completed: bool) -> None:
        if self._entered.pop():
            with self._guard():
                self._regions.leave(completed)

    def before_update(self) -> None:
        self._updates += 1
        if is_only_rank() or (self._updates > _FIRST_UPDATES and self._walks == self._regions.walks):
            return
        self._walks = self._regions.walks
        with self._guard():
            if self._regions.neighbours != self._neighbours:
                self._neighbours = set(self._regions.neighbours)
                ranks = tuple(sorted({dist.get_rank(), *self._neighbours}))
                self._recorder.emit(ModelParallel(how="pipeline", ranks=ranks))
            if (followed := self._describe()) != self._journaled:
                self._journaled = followed
                self._recorder.emit(structs.replace(followed))

    def _start_anew(self) -> None:
        self._inventory, self._updates = self._models.inventories, 0
        self._regions.forget()
        self._regions.follows_all = not all(self._models.history[name].synced for name in self._models.trainables())

    def _describe(self) -> Followed:
        """Of a model that is all in wrappers, and has no region, it is empty."""
        trainables, history = self._models.trainables(), self._models.history
        hidden = () if self._collectives.compiled is False else self._regions.compiled
        found = {name: each for name, each in self._regions.found.items() if name in trainables and name not in hidden}
        whole = {name: each for name, each in trainables.items() if history[name].shard is None}
        own = {name: each for name, each in whole.items() if not history[name].synced}
        for name in own:
            history[name].by_hand = bool(found.get(name) or self._neighbours)
        for name, parameter in own.items() if self._spans else ():
            for ranks in self._passed_through(parameter):
                self._shared["weights", ranks].add(name)
            for ranks in self._passed_through(parameter.grad):
                self._shared["gradient", ranks].add(name)
        size = sum(each.numel() for each in own.values() if each.grad is not None)
        for ranks in (ranks for ranks, values in self._buckets if values == size > 1):  # all gradients in one tensor
            self._shared["gradient", ranks].update(name for name, each in own.items() if each.grad is not None)
        copies = {name for name in (whole if any(found.values()) else own) if name in found and not found[name]}
        if all(region.doubtful for each in found.values() for region in each.values()):
            copies -= self._regions.after_gather  # only equal starts show that these are copies
        tables = (each.name for each in self._models.model_tensors() if each.table is not None) if own else ()
        return Followed(
            shards=self._shards(found),
            copies=sorted(copies),
            compiled=bool(own and hidden and self._collectives.compiled),
            shared=[Shared(what=what, ranks=ranks, names=sorted(each)) for (what, ranks), each in self._shared.items()],
            tables=sorted(own.keys() & tables),
        )

    def _shards(self, found: dict[str, Inside]) -> list[HandShards]:
        shards: dict[object, HandShards] = {}
        for name, regions in sorted(found.items()):
            for (how, ranks), region in sorted(regions.items(), key=itemgetter(0)):
                new = HandShards(how=how, ranks=ranks, names=[], doubtful=region.doubtful, deep=region.deep)
                new.closed = region.closed
                new.same_input = region.summed and region.layers == 1 and ranks not in self._spread_inputs
                key = how, ranks, new.doubtful, new.deep, new.closed, new.same_input
                shards.setdefault(key, new).names.append(name)
        return list(shards.values())

    def _note(self, call: Call) -> None:
        if call.kind in _SPREADS and call.node is None and self._updates < _FIRST_UPDATES and frames.is_inside_module():
            self._spread_inputs.add(call.ranks)
        if call.kind not in ("all_reduce", "broadcast") or not call.tensors[0].is_floating_point():
            return
        if call.node is None and call.kind == "all_reduce" and self._updates < _FIRST_UPDATES and self._pending():
            self._buckets.add((call.ranks, call.tensors[0].numel()))
        if call.node is None or call.backward:
            for storage, start, stop in (span for each in call.tensors for span in _span(each)):
                if len(spans := self._spans.setdefault(storage, set())) < _MOST_SPANS:
                    spans.add((start, stop, call.ranks))
        elif call.kind == "all_reduce" and self._recorder.sampled and _SUM not in call.node.metadata:
            self._follow_sum(call)

    def _pending(self) -> bool:
        """Whether there are gradients that no update has applied."""
        return any(each.added_to for each in self._models.history.values())

    def _passed_through(self, tensor: Tensor | None) -> Iterator[Ranks]:
        for storage, start, stop in _span(tensor):
            yield from (ranks for low, high, ranks in self._spans.get(storage, ()) if low <= start < stop <= high)

    def _follow_sum(self, call: Call) -> None:
        """The gradient is read before the node runs, since it may be changed in place, and is journaled after."""
        if call.tensors[0].numel() < 2 or (call.functional and call.tensors[0].grad_fn is not None):
            return
        call.node.metadata[_SUM], read = True, list[tuple[str, Sketch]]()
        call.node.register_prehook(partial(self._read_gradient, read, call.tensors[0].numel()))
        call.node.register_hook(partial(self._journal_gradient, read, call.ranks, frames.caller()))

    def _read_gradient(self, read: list[tuple[str, Sketch]], size: int, gradients: Sequence[Tensor | None]) -> None:
        with self._guard():
            if (first := gradients[0]) is not None and is_readable(first) and first.numel() == size:
                read[:] = [(dtype_name(first), self._recorder.meter.sketch(first.reshape(-1, first.shape[-1])))]

    def _journal_gradient(self, read: list[tuple[str, Sketch]], ranks: Ranks, where: str | None, *_: object) -> None:
        with self._guard():
            if read and not sends_gradient(node := running_node(), ranks):
                (dtype, sketch), names = read.pop(), self._regions.parameters_before(node)
                self._recorder.emit(SumGradient(ranks=ranks, dtype=dtype, sketch=sketch, parameters=names, where=where))


def _span(tensor: Tensor | None) -> Iterator[tuple[Any, int, int]]:
    if tensor is not None and is_readable(tensor) and tensor.layout is torch.strided:
        start = int(tensor.storage_offset()) * tensor.element_size()
        yield tensor.untyped_storage(), start, start + tensor.nbytes
