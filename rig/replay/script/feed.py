"""What the data loaders and the random draws share: the recording, and which of its rows make up a batch."""

import io
import linecache
import os
import pickle
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from rig import devices
from rig.hooks import frames
from rig.hooks.model_tensors import is_readable
from rig.parity.runs import divides_its_batches, needs_other_batches, reuses_batches
from rig.parity.shards import data_ranks
from rig.replay.script.spec import TraceSpec
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import coalesced
from rig.store.traces import StepTrace, Trace

Row = tuple[int, int, int]  # the number of a recorded batch, its rank, and the row in it


@dataclass(frozen=True)
class Collating:
    """One call of a data loader's `collate_fn`."""

    epoch: str
    draws: Counter[str] = field(default_factory=Counter)  # made so far, by their keys


class Feed:
    def __init__(self, spec: TraceSpec, trace: Trace, source: Sequence[Trace]) -> None:
        self.spec, self.trace, self.source = spec, trace, data_ranks(source)
        self.doubts: list[str] = []
        self.random_states: list[str] = []
        self.paused = False
        self.batch_size = 0  # of the latest batch from a data loader
        self.batches = 0  # as in StepTrace
        self.reuses_batches = bool(source) and reuses_batches(source)
        self.divides_batches = bool(source) and divides_its_batches(self.source)
        self.collating: Collating | None = None
        self._states: list[str] = []
        self._sites: dict[str, str] = {}

    def rows(
        self, sizes: Callable[[int], list[int]], index: int, *, each_micro_batch: bool = True, whole: bool = False
    ) -> list[Row]:
        """The rows of this rank's `index`th batch. `sizes(n)` lists those of the recorded ranks' `n`th batches.

        `whole`: every rank gets them all.
        """
        (rank, ranks), ratio = (
            (0, 1) if whole else self._data_rank_and_size(),
            self.spec.ratio if each_micro_batch else 1,
        )
        if self.spec.grouping == "mirrored":
            return [(index // ratio, 0, row) for row in range(sizes(index // ratio)[0])]
        shuffled = self.spec.grouping == "shuffled"
        across = shuffled and each_micro_batch and not self.reuses_batches  # a sample must stay in its step
        span = len(self.source[0].steps[0].micro_batches) if across else 1
        first = index // ratio // span * span
        batches = [(n, own, size) for n in range(first, first + span) for own, size in enumerate(sizes(n))]
        rows = [(n, own, row) for n, own, size in batches for row in range(size)]
        if shuffled:
            rows = _regrouped(rows)
        parts, part = span * ratio * ranks, (index - first * ratio) * ranks + rank
        if len(batches) % parts:
            return rows[len(rows) * part // parts : len(rows) * (part + 1) // parts]
        edges = [0, *accumulate(size for *_, size in batches)][:: len(batches) // parts]
        return rows[edges[part] : edges[part + 1]]

    def _data_rank_and_size(self) -> tuple[int, int]:
        """The ranks of a tensor-parallel group count as one."""
        (rank, ranks), follows = rank_and_size(), self.spec.follows
        if len(follows) != ranks:
            return rank, ranks
        firsts = [each for each, earlier in enumerate(follows) if earlier is None]
        return firsts.index(rank if (first := follows[rank]) is None else first), len(firsts)

    def site(self, recorded: Callable[[Trace], Iterable[str]]) -> str:
        """The text of the user's line that led here. Unlike its number, the text survives edits elsewhere in the file.

        `recorded` gives a trace's keys of the form `TEXT #...`. If the line itself was edited since the recording, it
        takes the text of the first recorded line that is no longer in the file.
        """
        frame = next((each for each in frames.stack() if frames.owner(each.f_code.co_filename) == "user"), None)
        if frame is None:
            return ""
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if self.spec.stored and text not in self._sites:
            known = [key.rpartition(" #")[0] for each in self.source for key in recorded(each)]
            taken = {"", *map(str.strip, linecache.getlines(frame.f_code.co_filename)), *self._sites.values()}
            self._sites[text] = text if text in known else next((each for each in known if each not in taken), text)
            self.trace.edited_lines += [text] * (self._sites[text] != text)
        return self._sites.get(text, text)

    def needs_other_ratio(self, first: StepTrace) -> bool:
        """Whether this first step shows that the replay must be made again, so that it can end here."""
        first_try = self.spec.one_process and self.spec.ratio == 1 and self.spec.grouping != "shuffled"
        return first_try and needs_other_batches(self.source, first)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Whatever runs inside is a part of something that is recorded as a whole, such as a sample."""
        paused, self.paused = self.paused, True
        if not paused:
            self.check_random_states()
        try:
            yield
        finally:
            self.paused = paused
            if not paused:
                self._states = _random_states()

    def check_random_states(self) -> None:
        """Note the global generators that were used by a function that is not recorded."""
        earlier, self._states = self._states, _random_states()
        self.random_states += [now for now, then in zip(self._states, earlier, strict=False) if now != then]


def _regrouped(rows: list[Row]) -> list[Row]:
    """The same order at every step: loaders count batches by epoch, and a sample must keep its random draws."""
    shuffled, generator = list(rows), random.Random(len(rows))
    for _ in range(8):
        generator.shuffle(shuffled)
        pairs = {(old[:2], new[:2]) for old, new in zip(rows, shuffled, strict=True)}
        if len(pairs) > len({old for old, _ in pairs}):  # some batch now has samples of several
            break
    return shuffled


def rank_and_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A sample is often a view of the whole dataset, which would be stored with it.
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Hasher(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickles hold the address of the storage.
        if isinstance(value, torch.Tensor) and is_readable(value):
            with devices.current.suspended():
                return str, (fingerprint(coalesced(value)),)
        return NotImplemented


def digest(value: Any) -> str:
    """Equal for equal samples."""
    hasher = _Hasher(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    hasher.dump(value)
    return xxhash.xxh3_64_hexdigest(file.getvalue())


def _random_states() -> list[str]:
    states = [
        torch.get_rng_state().numpy().tobytes(),
        pickle.dumps(random.getstate()),
        pickle.dumps(np.random.get_state()),
    ]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state().numpy().tobytes())
    return [xxhash.xxh3_64_hexdigest(each) for each in states]
