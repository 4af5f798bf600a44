"""Records what TorchRec drops as it shards a collection: frozen tables, and weights that the script has set."""

import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.adapters import torchrec_tables
from rig.hooks.adapters.torchrec_tables import Table, tables_of
from rig.hooks.clock import Clock
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store.events import Redrawn

_WHAT = "what TorchRec keeps of the tables that it shards"
_PROBE = 256  # rows


class ShardingHooks:
    def __init__(self, recorder: Recorder, models: Models, clock: Clock) -> None:
        self._recorder, self._models, self._clock = recorder, models, clock
        # By a table's module: some of its rows as TorchRec drew them. After sharding, their fingerprint and the line.
        self._drawn: weakref.WeakKeyDictionary[nn.Module, Tensor] = weakref.WeakKeyDictionary()
        self._redrawn: weakref.WeakKeyDictionary[nn.Module, tuple[str, str | None]] = weakref.WeakKeyDictionary()

    def patch_unsharded(self, patches: Patches, modules: ModuleType) -> None:
        around(patches, modules.EmbeddingBagCollection, "reset_parameters", self._draw)

    def patch_sharded(self, patches: Patches, kind: type, attribute: str) -> None:
        def shard(original: Function, sharded: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            with self._recorder.observing(_WHAT, "step"):
                self._before_sharding(sharded, module, getattr(module, attribute, {}))
            original(sharded, module, *args, **kwargs)
            with self._recorder.observing(_WHAT, "step"):
                self._after_sharding(sharded, getattr(module, attribute, {}))

        around(patches, kind, "__init__", shard)

    def before_lookup(self, tables: dict[str, Table]) -> None:
        """The script may have loaded its weights again since sharding."""
        meter = self._recorder.meter
        for name, table in tables.items() if self._redrawn else ():
            if (found := self._redrawn.pop(table.holder, None)) is not None:
                now, event = meter.fingerprint(_probe(table.holder)), Redrawn(name=name, where=found[1])
                self._recorder.emit(meter.derive(lambda a, b, event: event if a == b else None, found[0], now, event))

    def _draw(self, original: Function, module: Any) -> None:
        """Only an EmbeddingBagCollection on the CPU loses its weights."""
        original(module)
        with self._recorder.observing(_WHAT, "step"):
            self._drawn.update({each: _probe(each) for each in module.embedding_bags.values() if each.weight.is_cpu})

    def _before_sharding(self, sharded: Any, module: Any, tables: Any) -> None:
        """The unsharded tables and the optimizers that stood for the fused ones will not be trained."""
        torchrec_tables.frozen[sharded] = {name for name, each in tables.items() if not each.weight.requires_grad}
        self._models.forget(module)
        for parameter in module.parameters():
            for optimizer in getattr(parameter, "_in_backward_optimizers", ()):
                self._clock.forget(optimizer)

    def _after_sharding(self, sharded: Any, unsharded: Any) -> None:
        for name, table in tables_of(sharded)[0].items():
            if name not in unsharded or (drawn := self._drawn.get(unsharded[name])) is None:
                continue
            now, shards = _probe(unsharded[name]), _probe(table.holder)
            if now.is_cpu and not torch.equal(now, drawn.to(now.dtype)) and shards.numel() and not shards.is_meta:
                self._redrawn[table.holder] = self._recorder.meter.fingerprint(shards), frames.caller()


def _probe(table: nn.Module) -> Tensor:
    weights = table.get_parameter("weight").detach()
    return weights[:: max(1, len(weights) // _PROBE)].clone()
