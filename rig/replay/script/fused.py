"""TorchRec's fused tables. A kernel updates them during backward, so their change stands in for their gradient."""

from collections.abc import Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from rig import devices
from rig.hooks.adapters.torchrec_tables import tables_of
from rig.hooks.model_tensors import torchrec_kind
from rig.patching import Function, Patches
from rig.replay.script import state
from rig.replay.script.feed import Feed
from rig.replay.script.local_tensor import LocalTensor
from rig.store.traces import StepTrace

# They draw the tables anew, and may do so when an optimizer exists already.
_SHARDERS = {
    "torchrec.distributed.model_parallel": "DistributedModelParallel",
    "torchrec.distributed.embeddingbag": "ShardedEmbeddingBagCollection",
    "torchrec.distributed.embedding": "ShardedEmbeddingCollection",
}
_BY_WHOLE_ROWS = ("ROWWISE", "LAMB", "LARS")  # in the names of FBGEMM's optimizers


class FusedTables:
    def __init__(self, patches: Patches, feed: Feed) -> None:
        self._feed, self._before = feed, dict[str, tuple[LocalTensor, Tensor]]()
        for name in _SHARDERS:
            patches.after_import(name, partial(self._patch, patches))

    def begin(self, tensors: Mapping[str, LocalTensor]) -> None:
        fused = {name: each for name, each in tensors.items() if each.fused_rate and not each.is_empty}
        with devices.current.suspended():
            self._before = {name: (each, each.in_box(each.values).to("cpu", copy=True)) for name, each in fused.items()}

    def finish(self, step: StepTrace) -> None:
        """The change is divided by the rate. Under SGD that gives the gradient, and a scaled rate is no difference."""
        while self._before:
            name, (held, before) = self._before.popitem()
            rate = held.fused_rate and held.fused_rate()
            with devices.current.suspended():
                change = before.float().sub_(held.in_box(held.values).cpu()).div_(rate or 1.0)
            step.gradients[name], step.settings[name] = state.sketch(change, held.box), {"lr": rate or 0.0}

    def _patch(self, patches: Patches, module: ModuleType) -> None:
        if (sharder := vars(module).get(_SHARDERS[module.__name__])) is not None:
            patches.wrap(sharder, "__init__", self._shard)

    def _shard(self, original: Function, *args: Any, **kwargs: Any) -> None:
        with self._feed.unrecorded():
            original(*args, **kwargs)


def tables(module: nn.Module) -> Iterator[tuple[nn.Module, LocalTensor]]:
    """The fused tables of a sharded collection, each with the module that has it as its `weight`."""
    for table in tables_of(module)[0].values() if torchrec_kind(module) == "sharded" else ():
        if table.shard.fused and (weight := table.shard.parameter()) is not None:
            box, kernel, doubt = table.shard.box, getattr(table.kernel, "emb_module", None), None
            is_split = len(box.ranges[1]) > 1 or box.sizes[1] < box.shape[1]
            if kernel is not None and is_split and any(each in kernel.optimizer.name for each in _BY_WHOLE_ROWS):
                doubt = (
                    f"it is sharded by columns, and {kernel.optimizer.name} treats each shard as a table of its own, "
                    "so its update depends on the plan"
                )
            yield table.holder, LocalTensor(weight, box, table.shard, partial(_rate, kernel), doubt)


def unreadable(module: nn.Module) -> Iterator[str]:
    """Why some of the module's tables cannot be read."""
    if torchrec_kind(module) in ("sharded", "fused"):
        yield from tables_of(module)[1].values()


def _rate(kernel: Any) -> float | None:
    return None if kernel is None else float(kernel.get_learning_rate())
