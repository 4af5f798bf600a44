"""Records and replays a batch that no DataLoader made, as the tensors that the script holds when it calls its model.

A replay changes those tensors in place, so the labels in the caller's variables follow the model's inputs.
"""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rig import containers, devices
from rig.hooks import frames
from rig.hooks.model_tensors import is_readable
from rig.replay.script.feed import Feed
from rig.store.traces import MODEL_INPUT, Array

_MOST_ITEMS = 64  # a larger container is a dataset
_ROOM = 4  # a variable of the batch has a row for each sample, or at most this many times the inputs' values
_Recorded = list[dict[str, Array]]  # one rank's variables, by micro-batch


class LoopVariables:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._count = feed, 0
        self._ranks = [each.variables for each in feed.source]
        self._input, self._names = _batch(self._ranks)

    def at_forward(self, given: Any) -> None:
        """At the first call of a module in a micro-batch, with its arguments."""
        inputs = dict(_tensors(given, MODEL_INPUT, 4, any_object=True))
        held = [*inputs.items(), *_variables()]
        with torch.no_grad(), devices.current.suspended():
            if self._ranks:
                self._replay(held)
            else:
                lengths, size = {len(each) for each in inputs.values()}, sum(each.numel() for each in inputs.values())
                small = ((name, each) for name, each in held if len(each) in lengths or each.numel() <= _ROOM * size)
                self._feed.trace.variables.append({name: _array(each) for name, each in small})
        self._count += 1

    def _replay(self, held: Sequence[tuple[str, Tensor]]) -> None:
        feed, done = self._feed, set[int]()
        each_step = len(feed.source[0].steps[0].micro_batches) * feed.spec.ratio
        index = self._count % each_step if feed.spec.repeated else self._count
        for name, tensor in held:
            if name not in self._names or id(tensor) in done:
                continue
            if (values := self._joined(name, index)) is not None and values.ndim == tensor.dim():
                feed.trace.oversize |= name == self._input and len(values) > len(tensor)
                new = torch.from_numpy(values).to(tensor.device, tensor.dtype)
                tensor.data = devices.current.place_like(new, tensor)
                done.add(id(tensor))
            elif name.startswith(MODEL_INPUT):
                raise RuntimeError("the ranks' batches differ in shape, so the rig cannot concatenate them")

    def _joined(self, name: str, index: int) -> Array | None:
        per_sample = self._names[name]

        def recorded(number: int, rank: int) -> Array:
            """By sample, if it has a fixed number of rows for each, as flattened labels do."""
            own = self._ranks[rank][number % len(self._ranks[rank])][name]
            return own.reshape(len(own) // per_sample, per_sample, *own.shape[1:])

        try:
            rows = self._feed.rows(lambda n: [len(recorded(n, rank)) for rank in range(len(self._ranks))], index)
            return np.concatenate([recorded(number, rank)[row] for number, rank, row in rows])
        except (KeyError, ValueError):  # a rank lacked it, or had another shape
            return None


def _batch(ranks: Sequence[_Recorded]) -> tuple[str | None, dict[str, int]]:
    """The first input that differs by rank, and the variables of the batch, each with its rows for one sample.

    Those have a row for each sample, or else they differ both by rank and by step.
    """

    def differs(name: str, groups: Any) -> bool:
        return any(len({own[name].tobytes() for own in group if name in own}) > 1 for group in groups)

    every, by_rank = [own for each in ranks for own in each], list(zip(*ranks, strict=False))
    names = dict.fromkeys(name for own in every for name in own)
    first = next((name for name in names if name.startswith(MODEL_INPUT) and differs(name, by_rank)), None)
    found = {}
    for name in names:
        ratios = {divmod(len(own[name]), len(own[first])) for own in every if name in own and first and first in own}
        rows, rest = ratios.pop() if len(ratios) == 1 else (0, 1)
        if (rows, rest) == (1, 0) or (differs(name, by_rank) and differs(name, ranks)):
            found[name] = 1 if rest else rows
    return first, found


def _variables() -> Iterator[tuple[str, Tensor]]:
    """Those of the user's functions that are running. One that is in a container comes after its other names."""
    scopes = [each for each in frames.stack() if frames.owner(each.f_code.co_filename) == "user"]
    found = [
        pair
        for number, frame in enumerate(scopes)
        for name, value in frame.f_locals.items()
        for pair in _tensors(value, f"{number} {name}", 2, any_object=False)
    ]
    yield from sorted(found, key=lambda pair: pair[0].count("["))


def _tensors(value: Any, name: str, depth: int, *, any_object: bool) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        is_data = not value.requires_grad and not isinstance(value, nn.Parameter)
        if is_data and value.layout == torch.strided and is_readable(value) and value.dim() and value.numel():
            yield name, value
    elif depth and not isinstance(value, nn.Module) and (found := containers.members(value, any_object)) is not None:
        for key, member in () if isinstance(value, Sized) and len(value) > _MOST_ITEMS else found:
            if isinstance(key, str | int):
                yield from _tensors(member, f"{name}[{key}]", depth - 1, any_object=any_object)


def _array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy().copy()
