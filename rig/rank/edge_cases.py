"""Rewrites the ids that reach a model's lookup modules, as a hunt's case says. Every output keeps its shape."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rig import virtual
from rig.config.hunt_case import Case
from rig.hooks.model_tensors import TABLES, ModelTensors, is_readable
from rig.hooks.recorder import Recorder, is_off
from rig.replay import wrapper_stubs
from rig.store.measurements import Rewritten
from rig.training.strategies import RankInfo

_BAG_INPUTS = ("input", "offsets", "per_sample_weights")
_ONLY_BAGS = ("empty", "some-empty")

# References copy the hooks with the model, and a recorder cannot be copied.
_listeners: list[Callable[[str, Any], None]] = []


class Rewriting:
    def __init__(self, case: Case, model: nn.Module, rank_info: RankInfo, recorder: Recorder) -> None:
        self._case, self._recorder = case, recorder
        self._concerned = rank_info.rank == (case.rank or 0) % rank_info.ranks
        self._seen: set[str] = set()
        self._rewriters: list[_Rewriter] = []
        for name, module in ModelTensors().add(model).modules.values():
            if isinstance(module, TABLES) and case.table in (None, name):
                self._rewriters.append(rewriter := _Rewriter(case, name, rank_info))
                module.register_forward_pre_hook(rewriter.before, with_kwargs=True)
                if case.kind == "count" and isinstance(module, nn.EmbeddingBag) and module.mode == "sum":
                    module.register_forward_hook(rewriter.after, with_kwargs=True)

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        for rewriter in self._rewriters:
            rewriter.step = step
        _listeners.append(self._journal)
        try:
            yield
        finally:
            _listeners.pop()
        if step == 0 and self._concerned and not self._seen:
            self._recorder.unchecked("parity", f"the case {self._case}", "no lookup that it applies to ran in step 0")

    def _journal(self, name: str, table: Any) -> None:
        if name not in self._seen:
            self._seen.add(name)
            bags, padded = isinstance(table, nn.EmbeddingBag), table.padding_idx is not None
            self._recorder.tell(Rewritten(table=name, bags=bags, padded=padded))


class _Rewriter:
    """It depends only on the case, the step, the rank and the ids, so a reference's copy gives the same result."""

    def __init__(self, case: Case, name: str, rank_info: RankInfo) -> None:
        self._case, self._name, self._rank_info, self.step = case, name, rank_info, 0

    def before(self, table: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (call := self._call(table, args, kwargs)) is None:
            return None
        given, key = call.arguments, next(iter(call.arguments))
        if self._resizes(table, call):
            given.update(self._bags(table, given["input"], given["offsets"], given["per_sample_weights"]))
        elif (ids := self._same_shape(table, given[key])) is not None:
            given[key] = ids
        else:
            return None
        for listener in () if is_off() else _listeners:
            listener(self._name, table)
        return call.args, call.kwargs

    def after(self, table: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """A sum of thousands of vectors would make healthy training diverge, so it is scaled to their mean."""
        call = self._call(table, args, kwargs)
        if call is None or not self._resizes(table, call) or not isinstance(output, Tensor):
            return None
        return output / max(1.0, call.arguments["input"].numel() / max(1, len(output)))

    def _call(self, table: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments | None:
        """The call's arguments, if the case applies to it."""
        signature = inspect.signature(table.forward)
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:  # the call itself raises the same error
            return None
        call.apply_defaults()
        ids = next(iter(call.arguments.values()), None)
        if not isinstance(ids, Tensor) or not is_readable(ids) or ids.dtype not in (torch.int32, torch.int64):
            return None
        wanted = self._case.rewrites(self.step) and self._case.rank in (None, self._share(ids))
        return call if wanted else None

    def _share(self, ids: Tensor) -> int:
        if self._rank_info.strategy != "dp":
            return dist.get_rank() if dist.is_initialized() else 0
        return (
            wrapper_stubs.current_replica[-1]
            if wrapper_stubs.current_replica
            else torch.device(virtual.device_of(ids)).index or 0
        )

    def _resizes(self, table: Any, call: inspect.BoundArguments) -> bool:
        """The number of ids may change only in an EmbeddingBag, whose output shape does not depend on it."""
        if not isinstance(table, nn.EmbeddingBag) or tuple(call.arguments)[:3] != _BAG_INPUTS:
            return False
        ids, offsets = call.arguments["input"], call.arguments["offsets"]
        well_formed = ids.dim() == (2 if offsets is None else 1)
        return well_formed and self._case.kind in (*_ONLY_BAGS, "count")

    def _bags(self, table: Any, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> dict[str, Any]:
        bags = len(ids) if offsets is None else len(offsets) - table.include_last_offset
        places = torch.arange(bags, device=ids.device)
        if self._case.kind == "count" and bags:
            count = self._case.count_at(self.step) or 0
            lengths = (count + bags - 1 - places) // bags
        elif self._case.kind == "some-empty":
            lengths = (places % 2 == 1) * (places < bags - 1) * -(-ids.numel() // max(1, bags))
        else:
            lengths = torch.zeros_like(places)
        ends = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(ids.dtype if offsets is None else offsets.dtype)
        source = torch.arange(int(ends[-1]), device=ids.device) % max(1, ids.numel())
        if weights is not None:
            weights = weights.flatten()[source] if weights.numel() else weights.new_ones(len(source))
        ids = ids.new_full(source.shape, self._row(table)) if self._case.kind == "count" else ids.flatten()[source]
        offsets = ends if table.include_last_offset else ends[:-1]
        return dict(zip(_BAG_INPUTS, (ids, offsets, weights), strict=True))

    def _same_shape(self, table: Any, ids: Tensor) -> Tensor | None:
        kind, rows, shares = self._case.kind, table.num_embeddings, self._rank_info.world_size
        places = torch.arange(ids.numel(), device=ids.device).to(ids.dtype).reshape(ids.shape)
        if kind in ("one-id", "count"):
            count = self._case.count_at(self.step) or ids.numel()
            return ids.masked_fill(places < count, self._row(table))
        if kind == "padding" and table.padding_idx is not None:
            return torch.full_like(ids, table.padding_idx)
        if kind == "ends":
            return places.remainder(2).mul(rows - 1)
        if kind == "identical":
            return places.add(self._row(table)).remainder(rows)
        if kind == "disjoint" and rows >= shares:
            return ids.remainder(rows // shares).add(self._share(ids) * (rows // shares))
        return None

    def _row(self, table: Any) -> int:
        """It avoids the padding row, which would have no gradient."""
        row: int = self._case.row % table.num_embeddings
        return (row + 1) % int(table.num_embeddings) if row == table.padding_idx else row
