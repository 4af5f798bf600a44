"""TorchRec: reports the sharded and fused embedding tables that are in use as not checked."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from rig.hooks.adapters.adapter import Adapter
from rig.hooks.adapters.torchrec_tables import tables_of
from rig.hooks.model_tensors import submodules, torchrec_kind
from rig.hooks.shards import Claim

_FUSED = "FBGEMM's fused kernel updates it during backward, where the rig cannot read it"
_REPLICATED = "TorchRec keeps this data-parallel table in a batched kernel, which the rig does not read yet"


class TorchRecAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    @staticmethod
    def claims(module: nn.Module) -> Iterator[Claim]:
        if torchrec_kind(module) == "sharded":
            yield from (Claim(table.holder, "weight", table.shard) for table in tables_of(module)[0].values())

    def matches(self, module: nn.Module) -> bool:
        return torchrec_kind(module) in ("sharded", "fused")

    def before_forward(self, module: nn.Module) -> None:
        if id(module) in self._seen:
            return
        with self._recorder.observing("sharded and fused tables", "step"):
            self._seen.update({id(each): each for _, each in submodules(module, "")})
            path = self._models.path_of(module)
            parameters = _registered(module, f"{path}." if path else "")
            self._models.skipped[module] = set(map(id, parameters.values()))
            for name in parameters or [path or type(module).__name__]:
                self._recorder.unchecked(("step", "gradient", "reduction"), name, _reason(module, name))


def _registered(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The parameters under their names in the `state_dict`. Private children hold the same tables, batched."""
    found: dict[str, Tensor] = {prefix + name: each for name, each in module._parameters.items() if each is not None}
    for name, child in module._modules.items():
        if child is not None and not (name.startswith("_") and torchrec_kind(child) in ("fused", "internal")):
            found |= _registered(child, f"{prefix}{name}.")
    return found


def _reason(module: nn.Module, name: str) -> str:
    if torchrec_kind(module) == "fused":
        return _FUSED
    plans = getattr(module, "module_sharding_plan", None) or {}
    table = name.removesuffix(".weight").rpartition(".")[2]
    match getattr(plans.get(table), "sharding_type", None):
        case None:
            return "it is inside a module that TorchRec shards, and the rig does not check shards yet"
        case "data_parallel":
            return _REPLICATED
        case sharding:
            return f"TorchRec shards it {sharding.replace('_', '-')}, and the rig does not check shards yet"
