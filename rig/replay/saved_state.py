"""Finds the state that a checkpoint did not restore."""

import pickle
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rig import devices
from rig.containers import members
from rig.hooks.adapters import CLAIMS, dtensor
from rig.hooks.model_tensors import ModelTensors, is_readable, keeps_statistics, torchrec_kind
from rig.replay import unsharded_torchrec
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import coalesced
from rig.store.measurements import Lost
from rig.training import randomness
from rig.training.setup import Training

_MAX_DEPTH = 5
_PLAIN = (int, float, str, bytes, type(None))


def lost_state(run: Training, fresh: Training, rank: int) -> tuple[dict[str, Lost], int]:
    """The items that differ, under keys that stay the same between steps, and the number of items compared."""
    with devices.current.suspended():
        wanted, found = (
            {f"{lost.kind} {lost.name} {lost.what}": (lost, value) for lost, value in _state(each, rank)}
            for each in (run, fresh)
        )
    return {key: lost for key, (lost, value) in wanted.items() if found.get(key, (lost, None))[1] != value}, len(wanted)


def statistics(training: Training) -> set[tuple[str, Hashable]]:
    """The names and digests of the running estimates, which may differ by rank."""
    with devices.current.suspended():
        found = ModelTensors(CLAIMS).add(training.model)
        return {(each.name, _digest(each.tensor)) for each in found if keeps_statistics(each.module, each.name)}


def lost_fused_state(key: str) -> Lost:
    """`key` is one of `unsharded_torchrec.fused_states`."""
    name, _, state = key.rpartition(" ")
    return Lost(name=name, kind="optimizer", what=f"the fused optimizer's {state}", trained=True)


def _state(training: Training, rank: int) -> Iterator[tuple[Lost, Hashable]]:
    model_tensors = ModelTensors(CLAIMS).add(training.model)
    training.name_tensors(model_tensors)
    names = {id(tensor): name for name, tensor in training.trained.items()}
    # Beside the tables, TorchRec's modules hold only what routes the ids.
    collections = tuple(f"{path}." for path, each in model_tensors.modules.values() if torchrec_kind(each) == "sharded")
    yield from _of_fused_optimizers(training.model)
    for named in model_tensors:
        if rank and keeps_statistics(named.module, named.name):  # a checkpoint usually has only rank 0's
            continue
        unsaved = named.module is not None and named.name.rpartition(".")[2] in named.module._non_persistent_buffers_set
        if named.role == "attribute" or unsaved:
            lost = Lost(name=named.name, kind="attribute", what="its values", trained=id(named.tensor) in names)
        else:
            lost = Lost(name=named.name, kind="weights", what="its values", trained=True)
        yield lost, _digest(named.tensor)
    for name, tensor in training.trained.items():
        if id(tensor) not in model_tensors.tensors:
            yield Lost(name=name, kind="weights", what="its values", trained=True), _digest(tensor)
        if tensor.grad is not None:
            yield Lost(name=name, kind="gradient", what="its gradient"), _digest(tensor.grad)
    for optimizer in training.optimizers:
        yield from _of_optimizer(optimizer, names)
    for number, scheduler in enumerate(training.schedulers):
        state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else vars(scheduler)
        what = f"{type(scheduler).__name__}'s state"
        yield Lost(name=f"schedulers[{number}]", kind="scheduler", what=what, trained=True), _digest(state)
    covered = {*model_tensors.tensors, *model_tensors.modules, id(training.wrapped)}
    covered.update(map(id, (*training.optimizers, *training.schedulers)))
    for path, owner in (("workload", training.workload), *model_tensors.modules.values()):
        for key, value in () if f"{path}.".startswith(collections) else vars(owner).items():
            if id(value) not in covered:
                yield from _of_attribute(f"{path}.{key}".removeprefix("."), value, isinstance(owner, nn.Module))


def _of_fused_optimizers(model: nn.Module) -> Iterator[tuple[Lost, Hashable]]:
    for name, table in unsharded_torchrec.tables(model).items():
        for key, piece in unsharded_torchrec.fused_states(name, table).items():
            yield lost_fused_state(key), _digest(piece.values)
    for name, settings in unsharded_torchrec.fused_settings(model).items():
        yield Lost(name=name, kind="setting", what="the fused optimizer's lr", trained=True), settings.lr


def _of_optimizer(optimizer: Optimizer, names: dict[int, str]) -> Iterator[tuple[Lost, Hashable]]:
    kind = type(optimizer).__name__
    inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer keeps its shard of the state there
    for group in getattr(optimizer, "param_groups", ()):
        settings = {key: value for key, value in group.items() if key not in ("params", "initial_lr")}
        for position, tensor in enumerate(each for each in group["params"] if id(each) in names):
            name = names[id(tensor)]
            if state := getattr(inner, "state", {}).get(tensor):
                yield Lost(name=name, kind="optimizer", what=f"{kind}'s state", trained=True), _digest(state)
            for key, value in () if position else settings.items():
                yield Lost(name=name, kind="setting", what=f"{kind}'s {key}", trained=True), _digest(value)


def _of_attribute(name: str, value: Any, of_module: bool) -> Iterator[tuple[Lost, Hashable]]:
    if isinstance(value, randomness.GENERATORS):
        yield Lost(name=name, kind="object", what="its random state"), randomness.read_generator(value)
    elif isinstance(value, Tensor):
        yield Lost(name=name, kind="object", what="its values"), _digest(value)
    elif not isinstance(value, type) and callable(getattr(value, "state_dict", None)):  # a scaler, an average
        yield Lost(name=name, kind="object", what=f"{type(value).__name__}'s state"), _digest(value.state_dict())
    elif isinstance(value, _PLAIN) or not of_module:
        yield Lost(name=name, kind="value", what="its value"), _digest(value)


def _digest(value: Any, depth: int = _MAX_DEPTH) -> Hashable:
    if isinstance(value, Tensor):
        value = dtensor.local(value)
        return fingerprint(coalesced(value)) if is_readable(value) else type(value).__name__
    if isinstance(value, _PLAIN):
        return pickle.dumps(value) if isinstance(value, float) and value != value else value
    if depth and (items := members(value)) is not None:
        return frozenset((_digest(key, 0), _digest(each, depth - 1)) for key, each in items)
    return type(value).__name__
