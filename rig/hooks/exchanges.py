"""Sketches what goes into and comes out of each autograd Function that makes an all-to-all, and the gradients of both.

An exchange only moves values, so a value identifies its place on both sides, whatever the script's layout. Each
gradient is therefore weighted by a hash of the value that it belongs to, and the two sides' sums must match.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rig.hooks import frames
from rig.hooks.collectives import Call, Node, Ranks, is_in_graph, running_functions, running_node
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.recorder import Recorder, around
from rig.hooks.regions import RECOMPUTES, Regions
from rig.patching import Function, Patches
from rig.sparse.reads import as_sketch
from rig.store.events import Exchanged, ExchangedTensor

_WHAT = "the gradients through some all-to-alls"
_PROJECTIONS = 6
_ODD = -1640531535  # 2**32 divided by the golden ratio, as an int32
_EXCHANGE = "rig.exchange"  # a key of the node's metadata


@dataclass
class _Side:
    """The differentiable inputs or outputs, by position."""

    signs: dict[int, Tensor] = field(default_factory=dict)  # a byte for each value
    records: dict[int, ExchangedTensor] = field(default_factory=dict)
    complete: bool = False  # the gradients have been read


@dataclass
class _Exchange:
    """It may span two Functions: one that starts the all-to-all, and one that waits for it."""

    ranks: Ranks
    index: int = -1
    where: str | None = None
    dtypes: set[torch.dtype] = field(default_factory=set)
    pending: int = 0  # asynchronous calls that nothing has waited for
    inputs: _Side = field(default_factory=_Side)
    outputs: _Side | None = None


class ExchangeHooks:
    """A Function is wrapped once it has made an all-to-all, so its first call is not read."""

    def __init__(self, recorder: Recorder, regions: Regions) -> None:
        self._recorder, self._regions = recorder, regions
        self._wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: Counter[Ranks] = Counter()
        self._works: weakref.WeakValueDictionary[int, _Exchange] = weakref.WeakValueDictionary()  # by the handle's id
        self._follows_waits = False

    def install(self, patches: Patches) -> None:
        self._patches = patches

    def note(self, call: Call) -> None:
        if call.backward and call.kind in ("all_to_all", "to_one"):
            exchange = call.node.metadata.get(_EXCHANGE)
        elif call.kind != "all_to_all" or not call.tensors[0].is_floating_point():
            return
        elif call.function is not None and call.node is not None and not call.functional:
            exchange = call.node.metadata.setdefault(_EXCHANGE, _Exchange(call.ranks, where=frames.caller()))
            self._wrap(call.function)
        else:
            if call.node is not None or call.function is not None:
                self._skip("they are functional collectives, or in no Function that has a `ctx`")
            return
        if exchange is not None:
            exchange.dtypes.update(each.dtype for each in call.tensors)
            if call.work is not None:
                self._await(call.work, exchange)

    def _skip(self, reason: str) -> None:
        self._recorder.unchecked("reduction", _WHAT, reason)

    def _wrap(self, function: Any) -> None:
        if function not in self._wrapped:
            self._wrapped.add(function)
            around(self._patches, function, "forward", self._forward)

    def _await(self, work: object, exchange: _Exchange) -> None:
        if not self._follows_waits:
            self._follows_waits = True
            around(self._patches, dist.Work, "wait", self._wait)
        self._works[id(work)] = exchange
        exchange.pending += 1

    def _wait(self, original: Function, work: object, *args: Any, **kwargs: Any) -> Any:
        result = original(work, *args, **kwargs)
        if (exchange := self._works.pop(id(work), None)) is not None:
            exchange.pending -= 1
            with self._recorder.observing(_WHAT, "reduction"):
                function, node = next(running_functions(), (None, None))
                if node is not None and exchange.outputs is None:
                    node.metadata.setdefault(_EXCHANGE, exchange)
                    self._wrap(function)
        return result

    def _forward(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with self._recorder.observing(_WHAT, "reduction"):
            if (exchange := (node := args[0]).metadata.get(_EXCHANGE)) is not None and is_in_graph(node):
                if exchange.index < 0:
                    self._begin(exchange, node, args[1:])
                if exchange.inputs.records and not exchange.pending and exchange.outputs is None:
                    self._end(exchange, node, result if isinstance(result, tuple) else (result,))
        return result

    def _begin(self, exchange: _Exchange, node: Node, arguments: Sequence[object]) -> None:
        exchange.index = self._counts[exchange.ranks]
        self._counts[exchange.ranks] += 1
        if not self._recorder.sampled:
            return
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        edges = [each for each, _ in node.next_functions]
        wanted = {at: each for at, each in enumerate(tensors) if each.requires_grad}
        if len(tensors) != len(edges) or not all(map(_is_plain, wanted.values())):
            self._skip("the rig cannot read their tensors")
            return
        exchange.inputs = self._read_values(wanted)
        for at, record in exchange.inputs.records.items():
            record.parameters = self._regions.parameters_before(edges[at])
        node.register_hook(partial(self._after_backward, exchange))

    def _end(self, exchange: _Exchange, node: Node, results: Sequence[object]) -> None:
        wanted = {at: each for at, each in enumerate(results) if isinstance(each, Tensor) and each.is_floating_point()}
        if all(map(_is_plain, wanted.values())):
            exchange.outputs = self._read_values(wanted)
            node.register_prehook(partial(self._before_backward, exchange.outputs))

    def _read_values(self, tensors: dict[int, Tensor]) -> _Side:
        side = _Side()
        for at, tensor in tensors.items():
            hashes = _hashes(tensor)
            side.signs[at] = (hashes >> 24).to(torch.int8)
            checksum = self._recorder.meter.read(hashes.sum(dtype=torch.int64))
            side.records[at] = ExchangedTensor(size=tensor.numel(), dtype=dtype_name(tensor), checksum=checksum)
        return side

    def _read_gradients(self, side: _Side, gradients: Sequence[Tensor | None]) -> None:
        meter, (signs, side.signs) = self._recorder.meter, (side.signs, {})
        for at, own in signs.items():
            gradient = torch.zeros_like(own) if gradients[at] is None else gradients[at]
            if gradient is None or not _is_plain(gradient) or gradient.numel() != own.numel():
                return
            side.records[at].gradient = meter.derive(as_sketch, meter.read(_sketch(gradient, own)))
        side.complete = bool(signs)

    def _before_backward(self, outputs: _Side, gradients: Sequence[Tensor | None]) -> None:
        with self._recorder.observing(_WHAT, "reduction"):
            self._read_gradients(outputs, gradients)

    def _after_backward(self, exchange: _Exchange, gradients: Sequence[Tensor | None], _: object) -> None:
        inputs, outputs = exchange.inputs, exchange.outputs
        with self._recorder.observing(_WHAT, "reduction"):
            if not inputs.signs or RECOMPUTES in running_node().metadata:
                return
            if outputs is None or exchange.pending:
                self._skip("their Functions were not seen to wait for them")
                return
            self._read_gradients(inputs, gradients)
            if not (inputs.complete and outputs.complete):
                self._skip("the rig cannot read their tensors")
                return
            self._recorder.emit(
                Exchanged(
                    ranks=exchange.ranks,
                    index=exchange.index,
                    inputs=list(inputs.records.values()),
                    outputs=list(outputs.records.values()),
                    dtypes=sorted(str(each).removeprefix("torch.") for each in exchange.dtypes),
                    where=exchange.where,
                )
            )


def _is_plain(tensor: Tensor) -> bool:
    return is_readable(tensor) and tensor.layout is torch.strided and not tensor.is_complex()


def _hashes(tensor: Tensor) -> Tensor:
    bits = tensor.detach().float().reshape(-1).contiguous().view(torch.int32) * _ODD
    return (bits ^ (bits >> 15)) * _ODD


def _sketch(gradient: Tensor, signs: Tensor) -> Tensor:
    values = gradient.detach().reshape(-1).float()
    sums = [torch.where((signs >> bit & 1).bool(), values, -values).sum() for bit in range(_PROJECTIONS)]
    return torch.stack([*sums, torch.linalg.vector_norm(values)])
