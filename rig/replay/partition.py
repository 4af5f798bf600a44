"""Do the ranks' batches hold the samples of the global batch? The values tell, whatever the structure."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from rig.containers import members
from rig.sparse.layouts import parts

BatchSplit = Literal["partition", "dropped", "repeated", "unrelated"]
_DEEPEST = 6


def sharding(whole: Any, shards: Sequence[Any]) -> BatchSplit:
    batches = [dict(_leaves(batch, "", _DEEPEST)) for batch in (whole, *shards)]
    alike = all(batch.keys() == batches[0].keys() for batch in batches)
    groups: dict[Any, list[list[Tensor]]] = defaultdict(lambda: [[] for _ in batches])
    for position, batch in enumerate(batches):
        for path, tensor in batch.items():
            # In a list of samples, a sample's position depends on the shard.
            groups[path if alike else re.sub(r"\[\d+\]", "", path), tensor.dtype][position].append(tensor)
    kinds = {_kind(first, rest) for first, *rest in groups.values()} - {None}
    if "repeated" in kinds and kinds <= {"repeated", "partition", "familiar"}:
        return "repeated"
    if not kinds or kinds - {"partition", "dropped"}:
        return "unrelated"
    return "dropped" if "dropped" in kinds else "partition"


def _kind(whole: list[Tensor], shards: list[list[Tensor]]) -> str | None:
    """`None` for what holds no samples: a tensor that every rank gets, or offsets."""
    everything = [tensor for shard in shards for tensor in shard]
    if all(len(shard) == len(whole) and all(map(torch.equal, shard, whole)) for shard in shards):
        return None
    wanted, given = _values(whole), _values(everything)
    if len(wanted) == len(given) and torch.equal(wanted, given):
        return "partition"
    if all(map(_are_offsets, (*whole, *everything))):
        return None
    if not torch.isin(given, wanted).all():
        return "unrelated"
    if len(whole) == 1 and any(
        sum(a != b for a, b in zip(whole[0].shape, each.shape, strict=False)) > 1 for each in everything
    ):
        return "unrelated"  # each shard is padded to a length of its own
    if not Counter(given.tolist()) - Counter(wanted.tolist()):
        return "dropped"
    # Small ids recur by chance, so only distinct rows prove that a sample was given twice.
    rows = [_rows(tensor) for tensor in whole]
    distinct = len(whole) == 1 and len(set(rows[0])) == len(rows[0])
    repeated = [row for tensor in everything for row in _rows(tensor)]
    if distinct and set(repeated) <= set(rows[0]) and len(repeated) < len(rows[0]) + len(shards):
        return (
            "repeated"
            if whole[0].is_floating_point() or whole[0].dim() > 1 or set(repeated) == set(rows[0])
            else "familiar"
        )
    return "familiar"


def _rows(tensor: Tensor) -> list[bytes]:
    return [row.tobytes() for row in tensor.double().numpy()]


def _values(tensors: list[Tensor]) -> Tensor:
    flat = torch.cat([tensor.flatten() for tensor in tensors]) if tensors else torch.zeros(0)
    return (flat.double().nan_to_num() if flat.is_floating_point() else flat.long()).sort().values


def _are_offsets(tensor: Tensor) -> bool:
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
        return False
    return not len(tensor) or (int(tensor[0]) == 0 and bool((tensor.diff() >= 0).all()))


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value.copy())
    elif isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        value = torch.tensor(value)
    if isinstance(value, Tensor):
        if value.dim():  # a scalar is a count or a weight
            values = parts(value)[-1].cpu()
            yield path, torch.view_as_real(values) if values.is_complex() else values
    elif depth:
        for key, item in members(value, any_object=True) or ():
            yield from _leaves(item, path + (f"[{key}]" if isinstance(value, list) else f".{key}"), depth - 1)
