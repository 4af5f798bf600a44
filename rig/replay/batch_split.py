"""Tells whether the ranks' batches partition the global batch. It compares values, so any structure works."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from rig import devices
from rig.containers import members
from rig.sparse.layouts import parts

BatchSplit = Literal["partition", "dropped", "repeated", "unrelated"]
_MAX_DEPTH = 6


def classify_split(whole: Any, local: Sequence[Any]) -> BatchSplit:
    with devices.current.suspended():
        return _classify([dict(_leaves(batch, "", _MAX_DEPTH)) for batch in (whole, *local)])


def _classify(batches: list[dict[str, Tensor]]) -> BatchSplit:
    same_paths = all(batch.keys() == batches[0].keys() for batch in batches)
    groups: dict[Any, list[list[Tensor]]] = defaultdict(lambda: [[] for _ in batches])
    for position, batch in enumerate(batches):
        for path, tensor in batch.items():
            # In a list of samples, a sample's position depends on the rank.
            groups[path if same_paths else re.sub(r"\[\d+\]", "", path), tensor.dtype][position].append(tensor)
    kinds = {_classify_tensors(first, rest) for first, *rest in groups.values()} - {None}
    if "repeated" in kinds and kinds <= {"repeated", "partition", "subset"}:
        return "repeated"
    if not kinds or kinds - {"partition", "dropped"}:
        return "unrelated"
    return "dropped" if "dropped" in kinds else "partition"


def _classify_tensors(whole: list[Tensor], ranks: list[list[Tensor]]) -> str | None:
    """Returns "subset" if the ranks' values all occur in the global batch, and nothing more is known.

    `None` for tensors without samples: offsets, or a tensor that every rank gets.
    """
    everything = [tensor for rank in ranks for tensor in rank]
    if all(len(rank) == len(whole) and all(map(torch.equal, rank, whole)) for rank in ranks):
        return None
    expected, given = _values(whole), _values(everything)
    if len(expected) == len(given) and torch.equal(expected, given):
        return "partition"
    if all(map(_are_offsets, (*whole, *everything))):
        return None
    if not torch.isin(given, expected).all():
        return "unrelated"
    if len(whole) == 1 and any(
        sum(a != b for a, b in zip(whole[0].shape, each.shape, strict=False)) > 1 for each in everything
    ):
        return "unrelated"  # each rank pads to its own length
    if not Counter(given.tolist()) - Counter(expected.tolist()):
        return "dropped"
    # Small ids recur by chance, so only distinct rows prove that a sample was given twice.
    rows = [_rows(tensor) for tensor in whole]
    distinct = len(whole) == 1 and len(set(rows[0])) == len(rows[0])
    repeated = [row for tensor in everything for row in _rows(tensor)]
    if distinct and set(repeated) <= set(rows[0]) and len(repeated) < len(rows[0]) + len(ranks):
        conclusive = whole[0].is_floating_point() or whole[0].dim() > 1 or set(repeated) == set(rows[0])
        return "repeated" if conclusive else "subset"
    return "subset"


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
