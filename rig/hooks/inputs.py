"""Records what the models are trained on, and how samplers shuffle it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler

from rig.hooks import frames, probes
from rig.hooks.loaders import LoaderHooks
from rig.hooks.meter import Read
from rig.hooks.model_tensors import is_readable, jagged_in, values_in, wrapped_by
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.patching import Patches
from rig.store.events import Fed, Shuffled

_HEAD = 16
_DESCRIBED_PASSES, _MOST_PARTS = 64, 16
_MAX_INPUTS = 256  # between two backward passes; an evaluation that records gradients never makes one


class InputHooks:
    def __init__(self, recorder: Recorder, models: Models, loaders: LoaderHooks, probes: bool) -> None:
        self._recorder, self._models, self._loaders, self._probes = recorder, models, loaders, probes
        self.differentiated = False
        """Whether an input of the latest backward pass needed a gradient."""
        self._described, self._called = 0, False
        self._samplers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._sampler_count = 0
        self._passes: dict[int, Shuffled] = {}  # begun, and not yet known to feed training
        self._evaluated: dict[int, set[int]] = {}  # by id of a model in eval mode: the passes that supplied its inputs
        # By a dataset's id and the line that reads it: the dataset, and its latest sampler with that one's number.
        self._readers: dict[tuple[int, str | None], tuple[weakref.ref[Any], weakref.ref[Any], int]] = {}
        self._clear()

    def _clear(self) -> None:
        self._wrapped: int | None = None  # the id of the module that a wrapper is about to call
        self._fingerprints: list[str] = []
        self._lengths: list[int] = []
        self._needs_gradient = False
        self._random_state: bytes | None = None
        self._batch_statistics = False
        self._modes: set[bool] = set()  # `training` of the modules that have parameters
        self._autocast: str | None = None

    def install(self, patches: Patches) -> None:
        for sampler in (DistributedSampler, RandomSampler):
            around(patches, sampler, "__iter__", self._iterate)

    def before_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        is_root = self._models.is_root(module)
        if not torch.is_grad_enabled():
            if is_root and self._passes and any(parameter.requires_grad for parameter in module.parameters()):
                self._passes.clear()  # they feed an evaluation
            if (module._parameters or module._modules) and _is_outermost():
                self._loaders.evaluating()
            return
        if is_root and not module.training:
            self._evaluated[id(module)] = set(self._passes)
            self._loaders.evaluating()
        elif is_root:  # with no backward pass in between, that was an evaluation, though it recorded gradients
            for sampler in self._evaluated.pop(id(module), ()):
                self._passes.pop(sampler, None)
        if not self._recorder.sampled:
            return
        if is_root or module._parameters:
            self._modes.add(module.training)
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
            self._batch_statistics = self._batch_statistics or module.training
        if self._wrapped == id(module):
            self._wrapped = None
        elif (inner := wrapped_by(module)) is not None:
            self._wrapped = id(inner)
            self._modes.add(inner.training)
            self._read(inputs)
        elif is_root or self._random_state is None or (module._parameters and _is_outermost()):  # a part of the model
            self._read(inputs)

    def before_backward(self, loss: object) -> None:
        recorder, meter = self._recorder, self._recorder.meter
        for shuffled in self._passes.values():
            recorder.emit(shuffled)
        self._passes.clear()
        self._evaluated.clear()
        self._loaders.before_backward()
        self.differentiated = self._needs_gradient
        if self._probes:
            self._probes = False
            probes.journal_vocabularies(recorder)
        self._called |= self._random_state is not None
        if not self._called and recorder.sampled and isinstance(loss, Tensor) and is_readable(loss):
            recorder.unchecked(
                "data", "the model's inputs", "no module was called, so the losses stand for the batches"
            )
            with recorder.observing("the models' inputs", "data"):
                recorder.emit(Fed(inputs=meter.fingerprint(loss.detach()), by_loss=True))
        if self._fingerprints:
            with recorder.observing("the models' inputs", "data"):
                event = Fed(
                    inputs=meter.derive(_combined, self._fingerprints),
                    random=self._random_state != random_state(),
                    batch_statistics=self._batch_statistics,
                    eval_mode=self._modes == {False},
                    autocast=self._autocast,
                )
                if self._described < _DESCRIBED_PASSES:
                    self._described += 1
                    event.parts, event.lengths = self._fingerprints[:_MOST_PARTS], self._lengths[:_MOST_PARTS]
                if event.parts or event.random:
                    event.generators = xxhash.xxh3_64_hexdigest(self._random_state or b"")
                recorder.emit(event)
        self._clear()

    def _read(self, inputs: tuple[Any, ...]) -> None:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                self._autocast = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        with self._recorder.observing("the models' inputs", "data"):
            self._random_state = self._random_state or random_state()
            meter, tensors = self._recorder.meter, _samples_in(inputs) if len(self._fingerprints) < _MAX_INPUTS else []
            readings = meter.measure([Read("fingerprint", [each]) for each in tensors]) if tensors else []
            for index, tensor in enumerate(tensors):
                self._fingerprints.append(meter.item(readings, index))
                self._lengths.append(tensor.shape[0] if tensor.dim() else 0)
                self._needs_gradient |= tensor.requires_grad and not isinstance(tensor, nn.Parameter)

    def _iterate(self, original: Callable[..., Iterator[int]], sampler: Any) -> Iterator[int]:
        indices = original(sampler)
        if not getattr(sampler, "shuffle", True):
            return indices
        with self._recorder.observing("a sampler", "data"):
            where = frames.caller()
            if sampler not in self._samplers:
                self._samplers[sampler] = self._number(sampler, where)
            event = Shuffled(sampler=self._samplers[sampler], size=len(sampler), head=[], where=where)
            if isinstance(sampler, DistributedSampler):
                event.shard, event.seed = (sampler.rank, sampler.num_replicas), int(sampler.seed + sampler.epoch)
            self._passes[event.sampler] = event
            for passes in self._evaluated.values():
                passes.discard(event.sampler)
            return _recording_head(indices, event.head)
        return indices

    def _number(self, sampler: Any, where: str | None) -> int:
        """A sampler that is built anew for each epoch takes the number of the one that it replaces."""
        self._sampler_count = number = self._sampler_count + 1
        self._readers = {key: each for key, each in self._readers.items() if each[0]() is not None}
        dataset = getattr(sampler, "dataset", getattr(sampler, "data_source", None))
        if (earlier := self._readers.get(key := (id(dataset), where))) and earlier[1]() is None:
            number = earlier[2]
        with suppress(TypeError):  # a list has no weak references
            self._readers[key] = weakref.ref(dataset), weakref.ref(sampler), number
        return number


def _is_outermost() -> bool:
    """Whether no other module is calling the one whose forward pass begins."""
    return not frames.is_inside_module(beyond=1)


def _recording_head(indices: Iterator[int], head: list[int]) -> Iterator[int]:
    for index in indices:
        if len(head) < _HEAD:
            head.append(int(index))
        yield index


def _samples_in(inputs: tuple[Any, ...]) -> list[Tensor]:
    """Activations are left out: they depend on the weights as well as on the data."""
    return list(
        filter(is_readable, [*(each for each in values_in(inputs) if each.grad_fn is None), *jagged_in(inputs)])
    )


def random_state() -> bytes:
    state = torch.default_generator.get_state().numpy().tobytes()
    return state + torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else state


def _combined(fingerprints: list[str]) -> str:
    return fingerprints[0] if len(fingerprints) == 1 else xxhash.xxh3_64_hexdigest("".join(fingerprints).encode())
