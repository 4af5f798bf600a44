"""Follows DataParallel's replicas: how inputs were cut, what each changed, and every one's error."""

import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rig.hooks import frames
from rig.hooks.errors import attach, describe
from rig.hooks.forward import ForwardHooks
from rig.hooks.model_tensors import tensors_in
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.hooks.replicas import Replica, lost_updates
from rig.patching import Patches
from rig.store.events import Raised, Replicated, Split, Wrapping


@dataclass
class _Call:
    """One forward pass of a DataParallel."""

    wrapper: nn.DataParallel[Any]
    inputs: Any
    replicas: list[Replica] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    errors: list[Raised] = field(default_factory=list)


class DataParallelHooks:
    def __init__(self, recorder: Recorder, models: Models, forward: ForwardHooks) -> None:
        self._recorder, self._models, self._forward = recorder, models, forward
        self._call: _Call | None = None
        self._journaled: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        around(patches, nn.DataParallel, "forward", self._run)
        around(patches, nn.DataParallel, "parallel_apply", self._apply)
        # torch wraps each replica's exception in one of these, and raises only the first.
        around(patches, sys.modules["torch.nn.parallel.parallel_apply"].ExceptionWrapper, "__init__", self._keep_error)

    def name_module(self, module: nn.Module) -> str:
        """`encoder (TreeEncoder)`, for a replica's module too."""
        replicas = [replica.model_tensors for replica in self._call.replicas] if self._call else []
        known = (model_tensors.modules.get(id(module)) for model_tensors in (*replicas, self._models.model_tensors()))
        path = next((entry[0] for entry in known if entry), "")
        return f"{path} ({type(module).__name__})" if path else type(module).__name__

    def _run(self, original: Callable[..., Any], wrapper: nn.DataParallel[Any], /, *args: Any, **kwargs: Any) -> Any:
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
            self._call = None

    def _journal_wrapping(self, wrapper: nn.DataParallel[Any]) -> None:
        self._models.adopt(wrapper)
        names = self._models.model_tensors().tensors
        carried = [names[id(tensor)].name for tensor in (*wrapper.parameters(), *wrapper.buffers())]
        devices = len(wrapper.device_ids)
        self._recorder.tell(Wrapping(wrapper="DataParallel", carried=carried, devices=devices, where=frames.caller()))
        if len(set(wrapper.device_ids)) < 2:
            reason = "DataParallel has one device, where a misplaced tensor cannot show"
            self._recorder.unchecked("placement", "tensors on replicas", reason)

    def _apply(self, original: Callable[..., Any], wrapper: Any, replicas: Any, inputs: Any, kwargs: Any) -> Any:
        call = self._call
        if call is None or call.wrapper is not wrapper:
            return original(wrapper, replicas, inputs, kwargs)
        meter, before = self._recorder.meter, dict[str, str]()
        with self._recorder.observing("DataParallel's replicas", "placement"):
            path, _ = self._models.model_tensors().modules.get(id(wrapper.module), ("", None))
            call.replicas = [Replica(replica, f"{path}." if path else "") for replica in replicas]
            call.splits = list(_splits(call.inputs, list(zip(inputs, kwargs, strict=True)), wrapper.dim))
            before = call.replicas[0].fingerprints(meter) if self._recorder.sampled else {}
            # A new replica can have the id of one that is gone.
            self._forward.tables_called.difference_update(*(replica.model_tensors.modules for replica in call.replicas))
        if len(replicas) < len(wrapper.device_ids):
            reason = f"the input made only {len(replicas)} of {len(wrapper.device_ids)} shares"
            self._recorder.unchecked("placement", "some replicas", reason)
        outputs = original(wrapper, replicas, inputs, kwargs)
        with self._recorder.observing("DataParallel's replicas", "placement"):
            tensors = sum(len(replica.model_tensors.tensors) for replica in call.replicas)
            lost = lost_updates(call.replicas, before, meter) if self._recorder.sampled else []
            event = Replicated(tensors=tensors, replicas=len(replicas), lost=lost)
            event.skipped_tables = self._skipped(call.replicas)
            event.unsplit = len(replicas) > 1 and _is_unsplit(
                [*inputs[0], *kwargs[0].values()], [*inputs[1], *kwargs[1].values()]
            )
            self._recorder.emit(event)
        return outputs

    def _skipped(self, replicas: Sequence[Replica]) -> dict[str, list[int]]:
        skipped = defaultdict(list)
        for index, replica in enumerate(replicas):
            for named in replica.model_tensors:
                if (
                    named.table is not None
                    and named.table.sparse
                    and id(named.table) not in self._forward.tables_called
                ):
                    skipped[named.name].append(index)
        return dict(skipped)

    def _keep_error(self, original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        place = re.fullmatch(r"in replica (\d+) on device (\d+)", wrapper.where)
        if (call := self._call) is None or place is None or (error := sys.exception()) is None:
            return
        print(f"Error {wrapper.where}:\n{wrapper.exc_msg}", file=sys.stderr)
        with self._recorder.observing("a replica's error", "run"):
            raised = describe(error, call.replicas[int(place[1])].model_tensors)
            raised.replica, raised.device = int(place[1]), f"cuda:{place[2]}"
            call.errors.append(raised)


def _splits(whole: Any, shares: list[Any], dim: int) -> Iterator[Split]:
    pieces = [dict(tensors_in(share, "")) for share in shares]
    for path, tensor in tensors_in(whole, ""):
        cut = [piece[path] for piece in pieces if path in piece]
        if cut and all(-each.dim() <= dim < each.dim() for each in (tensor, *cut)):
            yield Split(shape=tuple(tensor.shape), dim=dim % tensor.dim(), sizes=[each.shape[dim] for each in cut])


def _is_unsplit(first: list[Any], second: list[Any]) -> bool:
    """torch hands an object that it cannot look into to every replica, whole."""
    objects = [(a, b) for a, b in zip(first, second, strict=False) if not isinstance(a, int | float | str | None)]
    return bool(objects) and all(a is b for a, b in objects)
