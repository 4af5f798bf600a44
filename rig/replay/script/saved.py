"""Writes and reads a recording's weights and gradients. A replay takes its own box from them, whatever theirs were."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from rig import devices
from rig.hooks.model_tensors import is_readable
from rig.replay.script.local_tensor import LocalTensor
from rig.sparse.boxes import Box
from rig.store.traces import TraceFolder

_ALWAYS_SAVED = 1 << 12  # a tensor with at most this many elements


class Saver:
    """Rank 0 saves what is not sharded, and the first rank that holds a shard saves that."""

    def __init__(self, folder: TraceFolder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._digests: dict[str, object] = {}

    def weights(self, step: int, tensors: Mapping[str, LocalTensor]) -> None:
        """A large tensor is saved again only if it has changed. In fine-tuning, most weights are often frozen."""
        own = {name: each.in_box(each.values) for name, each in tensors.items() if self._saves(each)}
        new = {name: each for name, each in own.items() if self._is_new(name, each)}
        self._save(tensors, new, self._folder.weights(step), self._folder.weights(step, self._rank))

    def gradients(
        self, step: int, update: int, tensors: Mapping[str, LocalTensor], found: Mapping[str, Tensor | None]
    ) -> None:
        own = {name: g for name, g in found.items() if self._saves(tensors[name]) and (g is None or is_readable(g))}
        paths = (self._folder.gradients(step, update, rank) for rank in (None, self._rank))
        self._save(tensors, own, *paths)

    def _saves(self, held: LocalTensor) -> bool:
        if held.box is None:
            return not self._rank and held.is_readable
        return not held.is_empty and (held.shard is None or self._rank == min(held.shard.replicas)) and held.is_readable

    def _save(
        self, tensors: Mapping[str, LocalTensor], values: Mapping[str, Tensor | None], whole: Path, own: Path
    ) -> None:
        plain, shards = dict[str, Tensor | None](), dict[str, object]()
        with devices.current.suspended():
            for name, each in values.items():
                if (box := tensors[name].box) is None:
                    plain[name] = each if each is None else each.detach().cpu()
                else:  # a view would be saved with all of its storage
                    copy = each if each is None else each.detach().to("cpu", copy=True)
                    shards[name] = box.shape, box.ranges, box.flat, copy
            if not self._rank:
                torch.save(plain, whole)
            if any(each.box is not None for each in tensors.values()):
                torch.save(shards, own)

    def _is_new(self, name: str, tensor: Tensor) -> bool:
        earlier = self._digests.pop(name, None)
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.numel() <= _ALWAYS_SAVED:
            return True
        with devices.current.suspended():
            content = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        self._digests[name] = tensor.shape, tensor.dtype, xxhash.xxh3_128_digest(content.data)
        return self._digests[name] != earlier


@dataclass
class Saved:
    """One tensor. A gradient that was None has no parts."""

    parts: dict[Box, Tensor] = field(default_factory=dict)

    def fits(self, held: LocalTensor) -> bool:
        return all(box.shape == held.shape for box in self.parts)

    def take(self, held: LocalTensor) -> Tensor | None:
        box = held.box or Box.whole(held.shape)
        if box in self.parts or not self.parts:
            return self.parts.get(box)
        whole = self._whole(box.shape)
        if not box.key:
            return whole
        if not whole.is_sparse or box.flat:
            return box.take(whole.to_dense())
        for dim in range(whole.dim()):
            whole = whole.index_select(dim, box.indices(dim, whole.device))
        return whole

    def _whole(self, shape: tuple[int, ...]) -> Tensor:
        if (whole := self.parts.get(Box.whole(shape))) is not None:
            return whole
        values = list(self.parts.values())
        if all(each.is_sparse and each.sparse_dim() == 1 for each in values):
            first, *others = (_in_whole_table(each, box) for box, each in self.parts.items())
            return sum(others, first)
        whole = torch.zeros(shape, dtype=values[0].dtype, device="cpu")
        for box, each in self.parts.items():
            box.put(each.to_dense(), whole)
        return whole


def weights(folder: TraceFolder, step: int, ranks: int) -> dict[str, Saved]:
    """The latest of each part, up to this step."""
    found: dict[str, Saved] = defaultdict(Saved)
    for number in range(step + 1):
        for rank in (*reversed(range(ranks)), None):  # of two ranks with one box, the first counts
            for name, parts in _load(folder.weights(number, rank)):
                kept = found[name].parts.items()  # a buffer can change its shape
                found[name] = Saved({box: old for box, old in kept if all(box.shape == b.shape for b in parts)} | parts)
    return dict(found)


def gradients(folder: TraceFolder, step: int, ranks: int) -> dict[tuple[str, int], Saved]:
    """By name, and the number of the tensor's own update in the step. The ranks may have other optimizers."""
    found: dict[tuple[str, int], Saved] = defaultdict(Saved)
    for rank in (*reversed(range(ranks)), None):
        updates = Counter[str]()
        for path in takewhile(Path.exists, (folder.gradients(step, update, rank) for update in count())):
            for name, parts in _load(path):
                found[name, updates[name]].parts.update(parts)
                updates[name] += 1
    return dict(found)


def _load(path: Path) -> Iterator[tuple[str, dict[Box, Tensor]]]:
    content: dict[str, Any] = (
        torch.load(path, map_location="cpu", mmap=True, weights_only=True) if path.exists() else {}
    )
    for name, entry in content.items():
        *box, values = entry if isinstance(entry, tuple) else (entry,)
        yield name, {} if values is None else {Box(*box) if box else Box.whole(values.shape): values}


def _in_whole_table(part: Tensor, box: Box) -> Tensor:
    rows, values = box.rows(part._indices()[0]), part._values()
    padded = values.new_zeros(len(rows), *box.shape[1:])
    padded.flatten(1)[:, box.columns(values.device)] = values.flatten(1)
    return torch.sparse_coo_tensor(rows[None], padded, box.shape, check_invariants=False)
