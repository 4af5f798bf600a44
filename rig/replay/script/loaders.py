"""Records each DataLoader's samples before they are collated, or passes recorded samples to its `collate_fn`.

Samples are recorded and not their indices, since a dataset may augment them at random. Because the script's own
function collates them, padding and offsets are right for whichever samples share a batch.
"""

import copy
import itertools
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from rig.patching import Function, Patches
from rig.replay.script.feed import Collating, Feed, digest, dumps

_END = object()


class Loaders:
    def __init__(self, patches: Patches, feed: Feed) -> None:
        self._feed, self._epochs = feed, Counter[str]()
        patches.wrap(DataLoader, "__iter__", self._iterate)
        patches.wrap(DataLoader, "__len__", self._length)

    def _iterate(self, original: Function, loader: DataLoader[Any]) -> Iterator[Any]:
        feed = self._feed
        if feed.paused:
            yield from original(loader)
            return
        self._epochs[site := feed.site(lambda trace: trace.samples)] += 1
        epoch = f"{site} #{self._epochs[site]}"
        recorded = [each.samples.get(epoch, []) for each in feed.source[: 1 if feed.divides_batches else None]]
        feed.trace.batch_sizes[epoch] = _batch_size(loader)
        kept, read = feed.trace.samples.setdefault(epoch, []), feed.batches
        for samples, whole in (
            self._replayed(loader, epoch, recorded) if any(recorded) else self._read(original, loader)
        ):
            if not feed.source and not feed.paused:
                feed.trace.first_batches += [] if kept else [digest(samples)]
                kept.append([dumps(each) for each in samples])
            feed.batches = max(feed.batches, read := read + 1)
            feed.batch_size, feed.collating = len(samples), Collating(epoch)
            try:
                batch = loader.collate_fn(samples[0].batch if whole else samples)
            finally:
                feed.collating = None
            yield batch
        feed.trace.finished_epochs.append(epoch)

    def _read(self, original: Function, loader: DataLoader[Any]) -> Iterator[tuple[list[Any], bool]]:
        """Each batch's samples. If the dataset yields whole batches, each of these counts as one sample."""
        bare = copy.copy(loader)
        vars(bare).update(collate_fn=_uncollated, pin_memory=False)
        if loader.worker_init_fn is None:  # a worker would send each sample through a file descriptor of its own
            vars(bare).update(num_workers=0, persistent_workers=False, timeout=0)
        with self._feed.unrecorded():
            batches = original(bare)
        while True:
            with self._feed.unrecorded():
                batch = next(batches, _END)
            if batch is _END:
                return
            if loader.batch_sampler is not None and isinstance(batch, list):
                yield batch, False
            else:
                yield [_Whole(batch)], True

    def _replayed(
        self, loader: DataLoader[Any], epoch: str, recorded: Sequence[list[list[bytes]]]
    ) -> Iterator[tuple[list[Any], bool]]:
        feed, count = self._feed, max(map(len, recorded))

        def sizes(number: int) -> list[int]:
            return [len(own[number % count]) if number % count < len(own) else 0 for own in recorded]

        # A script that reads ahead of the recording gets its first batches again.
        for index in range(count * feed.spec.ratio) if epoch in feed.source[0].finished_epochs else itertools.count():
            rows = feed.rows(sizes, index, whole=feed.divides_batches)
            samples = [pickle.loads(recorded[rank][n % count][row]) for n, rank, row in rows]
            if (whole := any(isinstance(each, _Whole) for each in samples)) and len(samples) > 1:
                raise RuntimeError("the dataset yields whole batches, which the rig cannot merge")
            feed.trace.oversize |= len(samples) > _batch_size(loader)
            yield samples, whole

    def _length(self, original: Function, loader: DataLoader[Any]) -> int:
        """An epoch of a replay has as many steps as the recorded one."""
        feed, key = self._feed, type(loader.dataset).__name__
        with suppress(TypeError):  # a wrapper of an iterable dataset
            key += f" of {len(loader.dataset)}" if isinstance(loader.dataset, Sized) else ""
        if feed.source and feed.source[0].lengths.get(key):
            return feed.source[0].lengths[key] * feed.spec.ratio
        length = feed.trace.lengths[key] = int(original(loader))
        return length


class _Whole:
    def __init__(self, batch: Any) -> None:
        self.batch = batch


def _batch_size(loader: DataLoader[Any]) -> int:
    return int(loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1)


def _uncollated(samples: Any) -> Any:
    return samples
