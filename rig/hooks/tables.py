"""Names the sharded and fused embedding tables that are in use, none of which is checked."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rig.hooks import torchrec
from rig.hooks.model_tensors import submodules
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, is_off
from rig.patching import Patches

_FUSED = "FBGEMM's fused kernel updates it during backward, where the rig cannot read it"
_REPLICATED = "TorchRec keeps this data-parallel table in a batched kernel, which the rig does not read yet"


class TableHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._parameters: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.callback(register_module_forward_pre_hook(self._before_forward).remove)

    def parameter_ids(self) -> set[int]:
        return {key for keys in self._parameters.values() for key in keys}

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if is_off() or torchrec.kind_of(module) in (None, "internal") or id(module) in self._seen:
            return
        with self._recorder.observing("sharded and fused tables", "step"):
            self._seen.update({id(each): each for _, each in submodules(module, "")})
            path = self._models.model_tensors().modules.get(id(module), ("", None))[0]
            parameters = _registered(module, f"{path}." if path else "")
            self._parameters[module] = set(map(id, parameters.values()))
            for name in parameters or [path or type(module).__name__]:
                for family in ("step", "gradient", "reduction"):
                    self._recorder.unchecked(family, name, _reason(module, name))


def _registered(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The parameters under their names in the `state_dict`. Private children hold the same tables, batched."""
    found: dict[str, Tensor] = {prefix + name: each for name, each in module._parameters.items() if each is not None}
    for name, child in module._modules.items():
        if child is not None and not (name.startswith("_") and torchrec.kind_of(child) in ("fused", "internal")):
            found |= _registered(child, f"{prefix}{name}.")
    return found


def _reason(module: nn.Module, name: str) -> str:
    if torchrec.kind_of(module) == "fused":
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
