"""Records what a load restores, and what the models and optimizers hold when training goes on after it."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.hooks import frames, light
from rig.hooks.adapters import CLAIMS, dtensor
from rig.hooks.adapters.zero import holder_of
from rig.hooks.meter import Read, is_only_rank
from rig.hooks.model_tensors import ModelTensors, NamedTensor, dtype_name, is_readable
from rig.hooks.models import Models
from rig.hooks.optimizers import OptimizerHooks, parameters_of
from rig.hooks.recorder import Recorder, around, paused
from rig.patching import Function, Patches
from rig.sparse.boxes import Box
from rig.store.events import Held, Restored, Value
from rig.store.names import unwrapped

Live = dict[tuple[str, str], Tensor]  # by a parameter's name, and the key in its optimizer state or "" for the weights


class RestoreHooks:
    def __init__(self, recorder: Recorder, models: Models, optimizers: OptimizerHooks) -> None:
        self._recorder, self._models, self._optimizers = recorder, models, optimizers
        # By the id of a parameter: the fingerprint of the state that torch made up for it.
        self._placeholders: weakref.WeakKeyDictionary[Optimizer, dict[int, str]] = weakref.WeakKeyDictionary()
        # Since the last update:
        self._incomplete = False  # a load has left out some parameters
        self._read = False  # a distributed checkpoint was read
        self._read_copies = False  # and with it optimizer state, into tensors that no optimizer holds
        self.before_load: list[Callable[[nn.Module], None]] = []
        optimizers.on_update.append(self._before_update)

    def install(self, patches: Patches) -> None:
        around(patches, Optimizer, "load_state_dict", self._load_state)
        around(patches, nn.Module, "load_state_dict", self._load_weights)
        patches.after_import(
            "torch.distributed.checkpoint.state_dict",
            lambda module: around(patches, module, "_init_optim_state", self._make_placeholders),
        )

    def live(self) -> Live:
        parameters = self._models.parameters()
        found = {(name, ""): each for name, each in parameters.items()}
        for optimizer in self._optimizers.optimizers():
            for name, parameter in parameters.items():
                found |= {(name, key): each for key, each in _state(optimizer, parameter).items()}
        return found

    def parameter_with_state(self) -> str | None:
        """`None` unless every optimizer has state."""
        if not all(holder_of(each).state for each in self._optimizers.optimizers()):
            return None
        return next((name for (name, key), each in self.live().items() if key and each.dim()), None)

    def checkpoint_read(self, in_place: Live, copies_of_state: bool) -> None:
        self._read, self._read_copies = True, self._read_copies or copies_of_state
        weights = {name: each for (name, key), each in in_place.items() if not key}
        if weights:
            self._recorder.emit(self._restored_weights(weights))
        if state := {name: each for name, each in in_place.items() if name[1]}:
            names, parameters = list(dict.fromkeys(name for name, _ in state)), self._models.parameters()
            fingerprint = self._fingerprint(state.values())
            self._read_whole(names)
            self._recorder.emit(Restored(what="state", names=names, fingerprint=fingerprint, where=frames.caller()))
            for placeholders in self._placeholders.values():
                for name in names:
                    placeholders.pop(id(parameters[name]), None)

    def _make_placeholders(self, original: Function, optimizer: Optimizer) -> None:
        """To have tensors to load into, torch steps a new optimizer with a learning rate of 0. That is no training."""
        had_state = bool(holder_of(optimizer).state)
        with paused():
            original(optimizer)
        if not had_state:
            with self._recorder.observing("a new optimizer's state", "step"):
                made = {id(each): self._state_fingerprint(optimizer, each) for _, each in parameters_of(optimizer)}
                self._placeholders[optimizer] = made

    def _load_state(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        with self._recorder.observing("a restored optimizer", "step"):
            entries = [e for e in self._optimizers.entries(optimizer) if holder_of(optimizer).state.get(e.parameter)]
            tensors = (each for entry in entries for each in _state(optimizer, entry.parameter).values())
            names, fingerprint = [entry.name for entry in entries], self._fingerprint(tensors)
            self._read_whole(names)
            self._recorder.emit(Restored(what="state", names=names, fingerprint=fingerprint, where=frames.caller()))
            if self._read_copies or not self._read:  # a checkpoint from before the first update has placeholders too
                self._placeholders.pop(optimizer, None)
        return result

    def _load_weights(self, original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for listener in self.before_load:
            listener(module)
        result = original(module, *args, **kwargs)
        with self._recorder.observing("a restored model", "step"):
            self._models.adopt(module)
            missing = set(map(unwrapped, getattr(result, "missing_keys", ())))
            own = (each for each in ModelTensors(CLAIMS).add(module) if each.role == "parameter")
            given = {_identity(each): not {*map(unwrapped, (each.name, *each.aliases))} <= missing for each in own}
            named = [each for each in self._models.model_tensors() if _identity(each) in given]
            event = self._restored_weights({each.name: each.tensor for each in named if given[_identity(each)]})
            event.missing = {each.name: each.describe().shape for each in named if not given[_identity(each)]}
            if event.missing:
                self._incomplete = True
                unexpected = {unwrapped(key) for key in getattr(result, "unexpected_keys", ())}
                event.unused = _shapes(args[0] if args else kwargs["state_dict"], unexpected)
            self._recorder.emit(event)
        return result

    def _read_whole(self, names: Iterable[str]) -> None:
        for name in names:
            light.note_restore(self._models.history[name])

    def _restored_weights(self, weights: dict[str, Tensor]) -> Restored:
        self._read_whole(weights)
        shards = ((self._models.history[name].shard, each) for name, each in weights.items())
        fingerprint = self._fingerprint(each for shard, each in shards if shard and shard.by in ("FSDP", "DTensor"))
        return Restored(what="weights", names=list(weights), fingerprint=fingerprint, where=frames.caller())

    def _fingerprint(self, tensors: Iterable[Tensor]) -> str:
        """Empty if each tensor has one value throughout, as those of any two ranks may."""
        if is_only_rank():
            return ""
        unique = {id(each): dtensor.local(each) for each in tensors}.values()
        if not (values := [each.detach() for each in unique if is_plain(each) and each.numel() > 1]):
            return ""
        meter = self._recorder.meter
        varies = [meter.read(torch.ne(*torch.aminmax(each))) for each in values]
        readings = meter.measure([Read("fingerprint", values)])
        return meter.derive(lambda varies, readings: readings[0] if any(varies) else "", varies, readings)

    def _state_fingerprint(self, optimizer: Optimizer, parameter: Tensor) -> str:
        values = [each for each in map(dtensor.local, _state(optimizer, parameter).values()) if is_readable(each)]
        meter = self._recorder.meter
        return meter.derive("".join, meter.measure(Read("fingerprint", [each]) for each in values))

    def _before_update(self, optimizer: Optimizer) -> None:
        made = self._placeholders.pop(optimizer, None) if self._placeholders else None
        if not (made or self._read or self._incomplete):
            return
        read, self._read, self._read_copies, self._incomplete = self._read, False, False, False
        with self._recorder.observing("the weights and state after a load", "step"):
            meter, entries = self._recorder.meter, self._optimizers.entries(optimizer)
            prints = {
                entry.name: [made[id(entry.parameter)], self._state_fingerprint(optimizer, entry.parameter)]
                for entry in entries
                if made and id(entry.parameter) in made
            }
            event = Held(
                placeholders=meter.derive(lambda prints: [name for name, (a, b) in prints.items() if a == b], prints),
                values=list(self._values()) if read else [],
                rates=[rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float)],
            )
            self._recorder.emit(event)

    def _values(self) -> Iterator[Value]:
        """Those that training cannot have changed yet, as a fused update or `max_norm` does."""
        named = {each.name: each for each in self._models.model_tensors()}
        for (name, key), tensor in self.live().items():
            if name not in named or not tensor.dim():
                continue
            shard = named[name].shard
            if getattr(named[name].module, "max_norm", None) is not None or (shard and shard.by == "TorchRec"):
                what = "whether TorchRec's tables, and those with max_norm, keep what dcp.load read"
                self._recorder.unchecked("step", what, "they change before the optimizer steps")
                continue
            local = tensor if shard is None else shard.local(tensor)
            box = Box.whole(local.shape) if shard is None else shard.box
            if not is_plain(local) or (shard and shard.part(tensor)):
                self._recorder.unchecked("step", "some tensors after dcp.load", "the rig cannot sketch them")
            elif local.numel() == box.numel:
                yield value_of(self._recorder, local, box, name=name, state=key)


def value_of(recorder: Recorder, local: Tensor, box: Box, **fields: Any) -> Value:
    sketch = recorder.meter.sketch(local, box)
    return Value(shape=box.shape, part=box.key, size=box.numel, dtype=dtype_name(local), sketch=sketch, **fields)


def is_plain(tensor: Tensor) -> bool:
    dense = is_readable(tensor) and tensor.layout is torch.strided
    return dense and tensor.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = holder_of(optimizer).state.get(parameter)
    return (
        {str(key): each for key, each in state.items() if isinstance(each, Tensor)} if isinstance(state, dict) else {}
    )


def _identity(named: NamedTensor) -> tuple[int, object]:
    """The members of a flat parameter are one tensor."""
    flat = named.shard is not None and named.shard.box.flat
    return id(named.tensor), (id(named.module), named.name.rpartition(".")[2]) if flat else None


def _shapes(given: Mapping[str, Any], keys: set[str]) -> dict[str, tuple[int, ...]]:
    found = ((key, each) for key, each in given.items() if unwrapped(key) in keys)
    return {key: tuple(each.size()) if isinstance(each, Tensor) else () for key, each in found}
