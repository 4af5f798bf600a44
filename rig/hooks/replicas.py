"""Finds what a forward pass changed on DataParallel's replicas, which are thrown away after it."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from rig.hooks.meter import Meter
from rig.hooks.model_tensors import ModelTensors, is_readable, keeps_statistics
from rig.store.events import LostUpdate

_How = Literal["in place", "buffer assigned", "attribute assigned"]


class Replica:
    def __init__(self, module: nn.Module, prefix: str) -> None:
        self.model_tensors = ModelTensors().add(module, prefix)
        self._before = {key: vars(each) | each._buffers for key, (_, each) in self.model_tensors.modules.items()}

    def fingerprints(self, meter: Meter) -> dict[str, str]:
        return {
            named.name: meter.fingerprint(named.tensor)
            for named in self.model_tensors
            if named.role != "attribute"
            and is_readable(named.tensor)
            and not keeps_statistics(named.module, named.name)
        }

    def assignments(self, meter: Meter) -> Iterator[tuple[str, _How, bool]]:
        """Each buffer or attribute that was assigned to, and whether its value changed."""
        for key, (path, module) in self.model_tensors.modules.items():
            now = vars(module) | module._buffers
            # weight_norm, spectral_norm and pruning derive an attribute anew in every forward pass.
            hooks = module._forward_pre_hooks.values()
            derived = {getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks}
            for name, new in now.items():
                if new is (old := self._before[key].get(name)) or name in derived:
                    continue
                # A buffer that is not saved is a cache, and so is a new attribute that needs no gradient.
                kept = name in module._buffers and name not in module._non_persistent_buffers_set
                filled = old is None and isinstance(new, Tensor) and (kept or new.requires_grad)
                if filled or isinstance(old, Tensor) or type(old) in (int, float):
                    how: _How = "buffer assigned" if kept else "attribute assigned"
                    yield f"{path}.{name}" if path else name, how, _differs(old, new, meter)


def lost_updates(replicas: Sequence[Replica], before: dict[str, str], meter: Meter) -> list[LostUpdate]:
    changes: list[list[Any]] = []
    for index, replica in enumerate(replicas):
        changes += [[index, *assignment] for assignment in replica.assignments(meter)]
        for name, after in replica.fingerprints(meter).items() if index else ():  # replica 0 has the model's own
            changes.append([index, name, "in place", meter.derive(operator.ne, after, before.get(name))])
    return meter.derive(_by_name, changes)


def _by_name(changes: list[list[Any]]) -> list[LostUpdate]:
    lost: dict[str, LostUpdate] = {}
    for index, name, how, changed in changes:
        if changed:
            lost.setdefault(name, LostUpdate(name=name, how=how, replicas=[])).replicas.append(index)
    return list(lost.values())


def _differs(old: Any, new: Any, meter: Meter) -> bool:
    """`self.x = self.x.to(...)` is done again by each replica, so it loses nothing."""
    if not isinstance(old, Tensor):
        return type(new) is not type(old) or new != old
    if not (isinstance(new, Tensor) and is_readable(old) and is_readable(new)):
        return True
    differs: bool = meter.derive(operator.ne, meter.fingerprint(old.to(new.dtype)), meter.fingerprint(new))
    return differs
