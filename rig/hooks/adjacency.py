"""Records which nodes have edges, in a graph whose nodes are the rows of two tables, such as users and then items."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from rig.hooks.model_tensors import ModelTensors, is_readable
from rig.hooks.recorder import Recorder
from rig.sparse.layouts import is_sparse, parts
from rig.store.events import Linked

_EDGES = 1 << 22  # at a time, to limit the memory


def journal_links(recorder: Recorder, model_tensors: ModelTensors) -> None:
    if not (graphs := [each for each in model_tensors if _is_graph(each.tensor)]):
        return
    rows = {each.name: each.describe().shape[0] for each in model_tensors if each.table is not None}
    for graph in graphs:
        if tables := next(
            (each for each in combinations(rows, 2) if rows[each[0]] + rows[each[1]] == graph.tensor.shape[0]), ()
        ):
            ends = [torch.maximum(*each).mul_(each[0] != each[1]).amax() for each in _edges(graph.tensor)]
            event = partial(_event, graph.name, {name: rows[name] for name in tables})
            recorder.emit(recorder.meter.derive(event, recorder.meter.read(torch.stack(ends).amax())))


def _is_graph(tensor: Tensor) -> bool:
    if not is_sparse(tensor) or not is_readable(tensor) or tensor.dim() != 2:
        return False
    *indices, values = parts(tensor)
    return tensor.shape[0] == tensor.shape[1] and values.dim() == 1 and indices[-1].numel() > 0


def _edges(graph: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The two ends of each. It indexes nothing by them, since they may be invalid."""
    indices = parts(graph)[:-1]
    for start in range(0, indices[-1].shape[-1], _EDGES):
        plain = indices[-1][..., start : start + _EDGES]
        if graph.is_sparse:
            yield plain[0], plain[1]
        else:
            positions = torch.arange(start, start + len(plain), device=plain.device)
            yield torch.searchsorted(indices[0], positions, right=True) - 1, plain


def _event(name: str, tables: dict[str, int], last: int) -> Linked:
    return Linked(name=name, tables=tables, last=last)
