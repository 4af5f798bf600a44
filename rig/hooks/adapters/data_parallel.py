"""DataParallel: records how it split the inputs, what a forward pass changed on each replica, and each one's error."""

import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.errors import attach, describe
from rig.hooks.meter import Meter
from rig.hooks.model_tensors import ModelTensors, is_readable, keeps_statistics, tensors_in
from rig.hooks.recorder import around
from rig.patching import Function, Patches
from rig.store.events import LostUpdate, Raised, Replicated, Split, Wrapping

_How = Literal["in place", "buffer assigned", "attribute assigned"]


class Replica:
    """torch discards it after one forward pass, along with any change that was made to it."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self.model_tensors = ModelTensors().add(module, prefix)
        self._before = {key: vars(each) | each._buffers for key, (_, each) in self.model_tensors.modules.items()}

    def fingerprints(self, meter: Meter) -> dict[str, str]:
        own = (each for each in self.model_tensors if each.role != "attribute" and is_readable(each.tensor))
        return meter.fingerprints(
            {each.name: each.tensor for each in own if not keeps_statistics(each.module, each.name)}
        )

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


class _Call(Struct):
    """One forward pass of a DataParallel."""

    wrapper: nn.DataParallel[Any]
    inputs: Any
    replicas: list[Replica] = []
    splits: list[Split] = []
    errors: list[Raised] = []


class DataParallelAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._call: _Call | None = None
        self._journaled: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def matches(self, kind: type) -> bool:
        return issubclass(kind, nn.DataParallel)

    def install(self, patches: Patches) -> None:
        around(patches, nn.DataParallel, "forward", self._run)
        around(patches, nn.DataParallel, "parallel_apply", self._apply)
        # torch wraps each replica's exception in one of these, and raises only the first.
        around(patches, sys.modules["torch.nn.parallel.parallel_apply"].ExceptionWrapper, "__init__", self._keep_error)

    def _run(self, original: Function, wrapper: nn.DataParallel[Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            return original(wrapper, *args, **kwargs)
        if wrapper not in self._journaled:
            self._journaled.add(wrapper)
            with self._recorder.observing("DataParallel", "placement"):
                self._journal_wrapping(wrapper)
        self._call = call = _Call(wrapper, (args, kwargs))
        try:
            return original(wrapper, *args, **kwargs)
        except Exception as error:
            attach(error, sorted(call.errors, key=lambda raised: raised.replica or 0), call.splits)
            raise
        finally:
            self._call, self._models.replicas = None, []

    def _journal_wrapping(self, wrapper: nn.DataParallel[Any]) -> None:
        self._models.adopt(wrapper)
        names = self._models.model_tensors().tensors
        carried = [names[id(tensor)].name for tensor in (*wrapper.parameters(), *wrapper.buffers())]
        devices = len(wrapper.device_ids)
        self._recorder.tell(Wrapping(wrapper="DataParallel", carried=carried, devices=devices, where=frames.caller()))
        if len(set(wrapper.device_ids)) < 2:
            reason = "DataParallel has one device, where a misplaced tensor cannot show"
            self._recorder.unchecked("placement", "tensors on replicas", reason)

    def _apply(self, original: Function, wrapper: Any, replicas: Any, inputs: Any, kwargs: Any) -> Any:
        call = self._call
        if call is None or call.wrapper is not wrapper:
            return original(wrapper, replicas, inputs, kwargs)
        meter, before = self._recorder.meter, dict[str, str]()
        with self._recorder.observing("DataParallel's replicas", "placement"):
            path = self._models.path_of(wrapper.module)
            call.replicas = [Replica(replica, f"{path}." if path else "") for replica in replicas]
            self._models.replicas = [replica.model_tensors for replica in call.replicas]
            call.splits = list(_splits(call.inputs, list(zip(inputs, kwargs, strict=True)), wrapper.dim))
            before = call.replicas[0].fingerprints(meter) if self._recorder.sampled else {}
            # A new replica can have the id of one that is gone.
            self._models.tables_called.difference_update(*(each.modules for each in self._models.replicas))
        if len(replicas) < len(wrapper.device_ids):
            reason = f"the input made only {len(replicas)} of {len(wrapper.device_ids)} shares"
            self._recorder.unchecked("placement", "some replicas", reason)
        outputs = original(wrapper, replicas, inputs, kwargs)
        with self._recorder.observing("DataParallel's replicas", "placement"):
            tensors = sum(len(each.tensors) for each in self._models.replicas)
            lost = _lost_updates(call.replicas, before, meter) if self._recorder.sampled else []
            event = Replicated(tensors=tensors, replicas=len(replicas), lost=lost)
            event.skipped_tables = self._skipped(call.replicas)
            event.unsplit = len(replicas) > 1 and _is_unsplit(*([*inputs[i], *kwargs[i].values()] for i in (0, 1)))
            self._recorder.emit(event)
        return outputs

    def _skipped(self, replicas: Sequence[Replica]) -> dict[str, list[int]]:
        skipped, called = defaultdict(list), self._models.tables_called
        for index, replica in enumerate(replicas):
            for named in replica.model_tensors:
                if named.table is not None and named.table.sparse and id(named.table) not in called:
                    skipped[named.name].append(index)
        return dict(skipped)

    def _keep_error(self, original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        place = re.fullmatch(r"in replica (\d+) on device (\d+)", wrapper.where)
        if (call := self._call) is None or place is None or (error := sys.exception()) is None:
            return
        print(f"Error {wrapper.where}:\n{wrapper.exc_msg}", file=sys.stderr)
        with self._recorder.observing("a replica's error", "run"):
            raised = describe(error, call.replicas[int(place[1])].model_tensors)
            raised.replica, raised.device = int(place[1]), f"cuda:{place[2]}"
            call.errors.append(raised)


def _lost_updates(replicas: Sequence[Replica], before: dict[str, str], meter: Meter) -> list[LostUpdate]:
    assigned = [[list(each) for each in replica.assignments(meter)] for replica in replicas]
    after = [{}, *(replica.fingerprints(meter) for replica in replicas[1:])]  # replica 0 has the model's own tensors
    return meter.derive(_by_name, assigned, before, after)


def _by_name(assigned: list[list[Any]], before: dict[str, str], after: list[dict[str, str]]) -> list[LostUpdate]:
    lost: dict[str, LostUpdate] = {}
    for index, fingerprints in enumerate(after):
        in_place = [(name, "in place", each != before.get(name)) for name, each in fingerprints.items()]
        for name, how, changed in assigned[index] + in_place:
            if changed:
                lost.setdefault(name, LostUpdate(name=name, how=how, replicas=[])).replicas.append(index)
    return list(lost.values())


def _differs(old: Any, new: Any, meter: Meter) -> bool:
    """`self.x = self.x.to(...)` is done again by each replica, so it loses nothing."""
    if not isinstance(old, Tensor):
        return type(new) is not type(old) or new != old
    if not (isinstance(new, Tensor) and is_readable(old) and is_readable(new)):
        return True
    return meter.derive(str.__ne__, meter.fingerprint(old.to(new.dtype)), meter.fingerprint(new))


def _splits(whole: Any, shares: list[Any], dim: int) -> Iterator[Split]:
    pieces = [dict(tensors_in(share, "")) for share in shares]
    for path, tensor in tensors_in(whole, ""):
        found = [piece[path] for piece in pieces if path in piece]
        if found and all(-each.dim() <= dim < each.dim() for each in (tensor, *found)):
            yield Split(shape=tuple(tensor.shape), dim=dim % tensor.dim(), sizes=[each.shape[dim] for each in found])


def _is_unsplit(first: list[Any], second: list[Any]) -> bool:
    """torch passes an object that it cannot split to every replica unchanged."""
    objects = [(a, b) for a, b in zip(first, second, strict=False) if not isinstance(a, int | float | str | None)]
    return bool(objects) and all(a is b for a, b in objects)
