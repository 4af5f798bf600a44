"""DTensor, and so tensor and sequence parallelism: each parameter's box, and the inputs that must be replicated."""

import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rig import devices
from rig.containers import is_instance
from rig.hooks import frames
from rig.hooks.adapters.adapter import Adapter
from rig.hooks.collectives import has_compiled
from rig.hooks.meter import Meter
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.recorder import around
from rig.hooks.shards import Claim, Part, Shard
from rig.patching import Function, Patches
from rig.sparse.boxes import Box
from rig.store.events import ModelParallel, ReplicatedInput

_API = "torch.distributed.tensor._api"
_DTENSOR = f"{_API}.DTensor"
_INPUTS = "the inputs of tensor-parallel layers", "data"
_STYLES = "torch.distributed.tensor.parallel.style"
_MOST_INPUTS = 256  # in one forward pass


class DTensorAdapter(Adapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._inputs: int | None = None  # since a forward pass of the training began; None: there is no such pass
        self._groups: set[tuple[int, ...]] = set()
        self._unseen: set[tuple[int, ...]] = set()  # the groups of column-parallel layers that have had no input yet

    @staticmethod
    def claims(module: nn.Module) -> Iterator[Claim]:
        for key, parameter in module._parameters.items():
            if is_dtensor(parameter):
                registered = partial(_registered, weakref.ref(module), key)
                yield Claim(module, key, shard_of(parameter, by="DTensor", parameter=registered, reduced=False))

    def install(self, patches: Patches) -> None:
        patches.after_import(_API, partial(self._patch, patches))
        patches.after_import(_STYLES, lambda styles: around(patches, styles.ColwiseParallel, "_apply", self._apply))

    def matches(self, kind: type) -> bool:
        return True

    def before_forward(self, module: nn.Module) -> None:
        if self._inputs is None and torch.is_grad_enabled() and torch._C._current_graph_task_id() < 0:
            self._inputs = 0

    def before_backward(self) -> None:
        self._inputs = None

    def before_update(self) -> None:
        """No hook runs in a compiled graph."""
        for ranks in sorted(self._unseen) if self._unseen and has_compiled() else ():
            self._recorder.emit(ModelParallel(how="tensor", ranks=ranks, compiled=True))
        self._unseen.clear()

    def _apply(self, original: Function, style: Any, module: nn.Module, device_mesh: Any) -> Any:
        with self._recorder.observing(*_INPUTS):
            if len(ranks := ranks_of(device_mesh)) > 1 and all(each.is_replicate() for each in style.input_layouts):
                self._unseen.add(ranks)
        return original(style, module, device_mesh)

    def _patch(self, patches: Patches, api: ModuleType) -> None:
        around(patches, api.DTensor, "from_local", self._from_local)

    def _from_local(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._unseen and frames.is_inside_module():
            self._unseen.discard(ranks_of(result.device_mesh))
        # Outside a forward pass, the values are often those of an empty tensor that is to be filled.
        if self._inputs is not None and torch.is_grad_enabled():
            with self._recorder.observing(*_INPUTS):
                self._journal_input(result)
        return result

    def _journal_input(self, tensor: Any) -> None:
        recorder, mesh, values = self._recorder, tensor.device_mesh, tensor._local_tensor
        if mesh.get_coordinate() is None or len(ranks := replicas_of(tensor)) < 2:
            return
        if ranks not in self._groups:
            self._groups.add(ranks)
            recorder.emit(ModelParallel(how="tensor", ranks=ranks))
        # The result of a collective is not readable, and it is replicated anyway.
        if not recorder.sampled or self._inputs is None or not is_readable(values):
            return
        if self._inputs < _MOST_INPUTS:
            self._inputs += 1
            recorder.emit(replicated_input(recorder.meter, values, ranks))
        else:
            recorder.unchecked("data", "later inputs of tensor-parallel layers", f"a pass has over {_MOST_INPUTS}")


def replicated_input(meter: Meter, values: Tensor, ranks: tuple[int, ...]) -> ReplicatedInput:
    """Floating-point values are sketched, since some kernels round differently from call to call."""
    event = ReplicatedInput(ranks=ranks, shape=tuple(values.shape), dtype=dtype_name(values), where=frames.caller())
    if values.is_floating_point() and values.layout is torch.strided:
        event.sketch = meter.measure_one("sketch", values)
    else:
        event.fingerprint = meter.fingerprint(values)
    return event


def is_dtensor(tensor: object) -> bool:
    """It imports nothing."""
    return is_instance(tensor, _DTENSOR)


def shard_of(tensor: Any, **fields: Any) -> Shard:
    return Shard(
        box=box_of(tensor),
        ranks=ranks_of(tensor.device_mesh),
        replicas=replicas_of(tensor),
        local=local,
        part=partial(_part, tensor.placements),
        **fields,
    )


def local(tensor: Any) -> Tensor:
    values = tensor._local_tensor if is_instance(tensor, _DTENSOR) else tensor
    # The result of a collective that is under way. Its next use would wait for it too.
    plain: Tensor = values.trigger_wait() if type(values).__name__ == "AsyncCollectiveTensor" else values
    return plain


def box_of(tensor: Any) -> Box:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # this rank is not in the mesh
        return Box.at(tensor.shape, [0] * tensor.dim(), [0] * tensor.dim())
    return _box(tuple(tensor.shape), tuple(zip(tensor.placements, mesh.shape, coordinate, strict=True)))


def replicas_of(tensor: Any) -> tuple[int, ...]:
    return _ranks(tensor.device_mesh, tuple(dim for dim, each in enumerate(tensor.placements) if each.is_replicate()))


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return _ranks(mesh, tuple(range(mesh.ndim)))


@lru_cache(4096)
def _box(shape: tuple[int, ...], splits: Iterable[tuple[Any, int, int]]) -> Box:
    """For a strided shard, torch splits the indices as it would split values. A plain one needs no tensor of them."""
    with devices.current.suspended():
        indices: list[range | Tensor] = [range(length) for length in shape]
        for placement, count, own in (each for each in splits if getattr(each[0], "dim", None) is not None):
            held = indices[dim := placement.dim]
            if type(placement).__name__ == "Shard":
                size = -(-len(held) // count)
                indices[dim] = held[own * size : (own + 1) * size]
            else:
                held = held if isinstance(held, Tensor) else torch.arange(len(held), device="cpu") + held.start
                pieces, _ = placement._split_tensor(held.view(*[1] * dim, -1), count, with_padding=False)
                indices[dim] = pieces[own].flatten()
        return Box.of_indices(shape, indices)


@lru_cache(256)
def _ranks(mesh: Any, dims: tuple[int, ...]) -> tuple[int, ...]:
    """The ranks whose coordinates differ from this one's only along `dims`."""
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    with devices.current.suspended():
        along = mesh.mesh[tuple(slice(None) if dim in dims else at for dim, at in enumerate(coordinate))]
        return tuple(sorted(along.flatten().tolist()))


def _part(placements: tuple[Any, ...], tensor: Any) -> Part | None:
    if not is_instance(tensor, _DTENSOR) or tensor._spec.placements == placements:
        return None
    coordinate = tensor.device_mesh.get_coordinate() or ()
    summed = [at for at, each in zip(coordinate, tensor.placements, strict=False) if each.is_partial("sum")]
    return Part(box_of(tensor), tuple(summed))


def _registered(module: weakref.ref[nn.Module], key: str) -> Tensor | None:
    return None if (owner := module()) is None else owner._parameters.get(key)
