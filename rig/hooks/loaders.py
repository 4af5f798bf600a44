"""Records which samples each DataLoader gave to training, and which to an evaluation."""

import math
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, Subset, SubsetRandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rig.hooks import frames
from rig.hooks.meter import is_only_rank
from rig.hooks.model_tensors import is_readable, tensors_in
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store import samples
from rig.store.events import Loaded, Pass, PassEnded

_WHAT = "a DataLoader's samples"
_MOST_PASSES = 6  # that train, and as many that evaluate
_MOST_PENDING = 256  # batches
_READ_AHEAD = 2  # batches that a prefetching wrapper may hold when its loader is exhausted
_LARGEST_POOL = 1 << 24
_INNER = ("batch_sampler", "sampler", "batches", "dataset")


@dataclass(eq=False)
class _Reading:
    """One pass of an iterator."""

    begun: Pass
    indices: deque[Any] = field(default_factory=deque)  # of the batches that the workers have been asked for
    samples: int = 0
    role: bool | None = None  # whether it trains; None until one of its batches has been used
    planned: int | None = None  # by its DistributedSampler
    ended: bool = False
    source: tuple[Any, Callable[[Any], Any] | None] | None = None  # its dataset and `collate_fn`, for a probe


@dataclass(eq=False)
class _Batch:
    reading: _Reading
    event: Loaded
    evaluated: bool = False


class LoaderHooks:
    """A batch counts as trained on at the next backward pass, unless a forward pass without gradients used it up."""

    def __init__(self, recorder: Recorder, keeps_dataset: bool) -> None:
        self._recorder, self._keeps_dataset = recorder, keeps_dataset
        self._readings: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()
        self._datasets: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._pending: deque[_Batch] = deque(maxlen=_MOST_PENDING)
        self._journaled: Counter[bool] = Counter()  # passes, by whether they train
        self._numbers = 0
        self._lock = threading.RLock()  # a thread may fetch batches ahead
        self.source: tuple[Any, Callable[[Any], Any] | None] | None = None
        """With `keeps_dataset`: the first dataset with indices that was trained on, and its `collate_fn`."""

    def install(self, patches: Patches) -> None:
        around(patches, _BaseDataLoaderIter, "_reset", self._reset)
        around(patches, _BaseDataLoaderIter, "_next_index", self._next_index)
        around(patches, _BaseDataLoaderIter, "__next__", self._next)

    def restart(self) -> None:
        self._readings.clear()
        self._pending.clear()
        self._journaled.clear()

    def evaluating(self) -> None:
        with self._lock:
            for batch in self._pending:
                batch.evaluated = batch.reading.role is not True

    def before_backward(self) -> None:
        if self._pending:
            with self._lock, self._recorder.observing(_WHAT, "data"):
                self._journal_trained()

    def _journal_trained(self) -> None:
        while self._pending:
            reading = (batch := self._pending.popleft()).reading
            abandoned = reading.role is None and not reading.ended and reading not in self._readings.values()
            if abandoned and self._pending and self._pending[-1].reading is not reading:
                continue  # the script only looked at it, as in `next(iter(loader))`
            if batch.reading.role is False and not batch.evaluated:  # it was read ahead, before an evaluation
                batch.reading.role, batch.reading.begun = None, structs.replace(batch.reading.begun)
            self._journal(batch, batch.reading.role is not False)

    def finish(self) -> None:
        with self._lock:
            self._journal_evaluated()

    def _reset(self, original: Function, iterator: Any, *args: Any, **kwargs: Any) -> None:
        self._readings.pop(iterator, None)  # persistent workers keep their iterator
        original(iterator, *args, **kwargs)

    def _next_index(self, original: Function, iterator: Any) -> Any:
        index = original(iterator)
        with self._lock, self._recorder.observing(_WHAT, "data"):
            if (reading := self._reading(iterator)) is not None and reading.begun.size is not None:
                reading.indices.append(list(index) if type(index) is list else index)  # a sampler may reuse its list
        return index

    def _next(self, original: Function, iterator: Any) -> Any:
        if self._pending:
            with self._lock, self._recorder.observing(_WHAT, "data"):
                self._journal_evaluated()
        try:
            batch = original(iterator)
        except StopIteration:
            with self._lock, self._recorder.observing(_WHAT, "data"):
                self._end(iterator)
            raise
        except Exception:  # the script may go on without that batch
            if (failed := self._readings.get(iterator)) is not None and failed.indices:
                failed.indices.popleft()
            raise
        with self._lock, self._recorder.observing(_WHAT, "data"):
            if (reading := self._reading(iterator)) is not None:
                self._pending.append(last := _Batch(reading, _describe(iterator, reading, batch)))
                # Lightning takes as many batches as the loader's length, and so never exhausts it.
                rest = math.inf if reading.planned is None else reading.planned - reading.samples
                reading.ended = not rest or (rest < last.event.size and iterator._drop_last)
        return batch

    def _reading(self, iterator: Any) -> _Reading | None:
        if iterator not in self._readings:
            if iterator._num_yielded or self._journaled[True] >= _MOST_PASSES:
                return None
            root = _root(iterator._dataset)
            self._readings[iterator] = reading = _Reading(self._begin(iterator, root))
            sharding = (each for each in _chain(iterator._index_sampler) if isinstance(each, DistributedSampler))
            reading.planned = _attribute(next(sharding, None), "num_samples")
            if self._keeps_dataset and not is_only_rank() and self.source is None and reading.begun.size is not None:
                reading.source = root, iterator._collate_fn if iterator._auto_collation else None
        return self._readings[iterator]

    def _begin(self, iterator: Any, root: Any) -> Pass:
        dataset, samplers = iterator._dataset, list(_chain(iterator._index_sampler))
        self._numbers += 1
        event = Pass(
            number=self._numbers, dataset=self._number(root), view=self._number(dataset), where=frames.caller()
        )
        event.workers = iterator._num_workers
        event.sharded = any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in samplers)
        event.replacement = any(_attribute(each, "replacement") is True for each in samplers)
        if isinstance(root, IterableDataset):
            event.shuffles = any(map(_means_to_shuffle, _chain(root)))
        else:
            with suppress(Exception):  # with a sampler of its own, a dataset need not have a length
                event.size, event.pool = len(root), _pool(dataset, samplers, len(root))
            own = any(isinstance(each, DistributedSampler | RandomSampler) for each in samplers)  # InputHooks has these
            event.shuffles = not own and any(map(_means_to_shuffle, samplers))
        return event

    def _number(self, dataset: Any) -> int:
        self._datasets = {key: each for key, each in self._datasets.items() if each[0]() is not None}
        if id(dataset) in self._datasets:
            return self._datasets[id(dataset)][1]
        self._numbers += 1
        with suppress(TypeError):  # a list has no weak references
            self._datasets[id(dataset)] = weakref.ref(dataset), self._numbers
        return self._numbers

    def _end(self, iterator: Any) -> None:
        if (reading := self._readings.pop(iterator, None)) is None:
            return
        reading.ended, own = True, [each for each in self._pending if each.reading is reading]
        if reading.role is None and len(own) > _READ_AHEAD:  # nothing shows what the script read them for
            self._pending = deque((each for each in self._pending if each.reading is not reading), _MOST_PENDING)
        elif not own and reading.begun.number:
            self._journal_end(reading)

    def _journal_evaluated(self) -> None:
        for batch in [each for each in self._pending if each.evaluated]:
            self._pending.remove(batch)
            self._journal(batch, False)

    def _journal(self, batch: _Batch, trains: bool) -> None:
        reading = batch.reading
        if reading.role is None:
            reading.role = reading.begun.trains = trains
            self._journaled[trains] += 1
            if self._journaled[trains] > _MOST_PASSES:
                reading.begun.number = 0
            else:
                self._recorder.emit(reading.begun)
            self.source, reading.source = self.source or (reading.source if trains else None), None
        if reading.begun.number and (batch.event.indices or batch.event.fingerprints):
            self._recorder.emit(batch.event)
        if reading.ended and reading.begun.number and all(each.reading is not reading for each in self._pending):
            self._journal_end(reading)

    def _journal_end(self, reading: _Reading) -> None:
        if reading.role is not None:
            self._recorder.emit(PassEnded(number=reading.begun.number, samples=reading.samples))


def _describe(iterator: Any, reading: _Reading, batch: Any) -> Loaded:
    given = reading.indices.popleft() if reading.indices else None
    indices = _in_root(iterator._dataset, given) if getattr(iterator, "_in_order", True) else None
    tensors = [each for _, each in tensors_in(_opened(batch), "") if _has_rows(each)]
    lengths = Counter(map(len, tensors))
    size = (
        len(indices)
        if indices is not None and iterator._auto_collation
        else max(lengths, key=lengths.__getitem__, default=1)
    )
    event, first = Loaded(number=reading.begun.number, size=size), max(0, samples.FIRST_SAMPLES - reading.samples)
    if indices is not None and reading.begun.size is not None:
        event.indices = [*indices[:first].tolist(), *samples.followed(indices[first:], reading.begun.size).tolist()]
    if first and (indices is None or len(indices) == size):
        event.fingerprints = _fingerprints([each[:first] for each in tensors if len(each) == size])
    reading.samples += size
    return event


def _opened(batch: Any) -> Any:
    """A tokenizer's batch is a UserDict."""
    return vars(batch).get("data", batch) if type(batch).__module__ != "torch" and hasattr(batch, "__dict__") else batch


def _has_rows(tensor: Tensor) -> bool:
    return (
        is_readable(tensor) and tensor.layout is torch.strided and tensor.is_cpu and bool(tensor.dim() and len(tensor))
    )


def _fingerprints(tensors: list[Tensor]) -> list[str]:
    """One for each row. Zeros at its end do not count, since they may be padding."""
    rows = [
        each.detach().resolve_conj().reshape(len(each), -1).clone(memory_format=torch.contiguous_format)
        for each in tensors
        if each.numel()
    ]
    stored = (each.view(-1).view(torch.uint8).view(len(each), -1).numpy() for each in rows)
    joined = (b"|".join(part.tobytes().rstrip(b"\0") for part in parts) for parts in zip(*stored, strict=True))
    return [xxhash.xxh3_64_hexdigest(each)[:12] for each in joined]


def _root(dataset: Any) -> Any:
    return _root(dataset.dataset) if _is_subset(dataset) else dataset


def _is_subset(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and isinstance(dataset.indices, list | tuple | range | Tensor | np.ndarray)


def _in_root(dataset: Any, given: Any) -> NDArray[np.int64] | None:
    """The indices in the dataset under all Subsets. `None` if the sampler's keys are no integers."""
    try:
        indices = _integers(given)
        while _is_subset(dataset):
            own, dataset = dataset.indices, dataset.dataset
            indices = _integers(
                own[indices] if isinstance(own, Tensor | np.ndarray) else [own[i] for i in indices.tolist()]
            )
    except (TypeError, ValueError, IndexError, OverflowError):
        return None
    return indices


def _integers(values: Any) -> NDArray[np.int64]:
    if isinstance(values, Tensor) and not values.is_cpu:
        raise TypeError("reading them would wait for the device")
    if (array := np.atleast_1d(np.asarray(values))).dtype.kind not in "iu" or array.ndim > 1:
        raise TypeError("they are no indices")
    return array.astype(np.int64)


def _pool(dataset: Any, samplers: list[Any], size: int) -> list[int] | None:
    """The followed indices that the loader can draw. `None`: all."""
    lists = (each.indices if isinstance(each, SubsetRandomSampler) else each for each in samplers)
    chosen = next((each for each in lists if isinstance(each, list | tuple | range | Tensor | np.ndarray)), None)
    if chosen is None and not _is_subset(dataset):
        return None
    if isinstance(chosen, list | tuple) and chosen and isinstance(chosen[0], list | tuple):  # a list of batches
        chosen = [index for batch in chosen for index in batch]
    chosen = range(len(dataset)) if chosen is None else chosen
    indices = _in_root(dataset, chosen) if len(chosen) <= _LARGEST_POOL else None
    return [] if indices is None else samples.followed(indices, size).tolist()


def _chain(outer: Any, depth: int = 4) -> Iterator[Any]:
    """A sampler or a stream, and those that it wraps."""
    yield outer
    for key in _INNER if depth else ():
        if (inner := _attribute(outer, key)) is not None and (key != "dataset" or isinstance(inner, IterableDataset)):
            yield from _chain(inner, depth - 1)


def _attribute(value: Any, name: str) -> Any:
    """It runs no property."""
    return getattr(value, "__dict__", {}).get(name)


def _means_to_shuffle(value: Any) -> bool:
    """A library's wrapper has `set_epoch` whatever it wraps."""
    if (asked := _attribute(value, "shuffle")) is not None:
        return asked is True
    code = getattr(getattr(type(value), "set_epoch", None), "__code__", None)
    return code is not None and frames.owner(code.co_filename) == "user"
