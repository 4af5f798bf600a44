"""Collects the spans of many reads, so that one launch on each device reads them all."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rig.hooks.host_copies import Transfers, Words
from rig.sparse import gpu_jobs, scan
from rig.sparse.gpu_jobs import Job, Scanned
from rig.sparse.gpu_kernel import GpuKernel
from rig.sparse.reads import PEAK, SKETCH, Read, Reading, Span, is_exact, reading, spans

_MOST_BYTES = 1 << 28  # of tensors that wait for a launch, since any but a parameter may be a temporary one


class _Launch:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.spans: list[Span] = []  # they keep the jobs' memory alive
        self.first_programs: list[int] = []
        self.programs = 0
        self.words = Words()  # until it is launched, as if its transfer had failed
        self._scanned: list[Scanned] | None = None

    def scanned(self) -> list[Scanned]:
        if self._scanned is None:
            self._scanned = gpu_jobs.scanned(self.words.array(), self.first_programs)
        return self._scanned


class _Numbers:
    """Small tensors of one device and dtype, which one operation joins."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.length = 0
        self.words = Words()


_Place = tuple[_Launch, int, int, bool, torch.dtype]  # a job, what it is asked for, whether it hashes, and its dtype


class Batch:
    """Each method returns a function, which gives the value once it has arrived and keeps no tensor alive."""

    def __init__(self, transfers: Transfers, kernel_on: Callable[[torch.device], GpuKernel | None]) -> None:
        self._transfers, self._kernel_on = transfers, kernel_on
        self._launches: dict[GpuKernel, _Launch] = {}
        self._numbers: dict[tuple[torch.device, torch.dtype], _Numbers] = {}
        self._bytes = 0
        self.is_urgent = False  # the next kernel may make the device fail, and a value would explain why

    def add(self, read: Read) -> Callable[[], Reading]:
        seeds, places = 0, []
        for span in spans(read):
            seeds += span.seed
            places += self._add_span(span)
        if self._bytes > _MOST_BYTES:
            self.launch()
        return partial(_reading, read.kind, is_exact(read), seeds, places)

    def add_numbers(self, tensor: Tensor) -> Callable[[], Any]:
        """As `tensor.tolist()`."""
        floating, shape = tensor.is_floating_point(), tensor.shape
        if (numbers := self._numbers.get(key := (tensor.device, tensor.dtype))) is None:
            numbers = self._numbers[key] = _Numbers()
        place = slice(numbers.length, numbers.length + tensor.numel())
        numbers.tensors.append(tensor.detach().reshape(-1))
        numbers.length = place.stop
        return lambda: numbers.words.array()[place].view(np.float64 if floating else np.int64).reshape(shape).tolist()

    def launch(self) -> None:
        launches, self._launches, self._bytes = self._launches, {}, 0
        for kernel, launch in launches.items():
            jobs, kept, launch.jobs, launch.spans = launch.jobs, launch.spans, [], []
            if jobs:
                launch.words = self._transfers.add(kernel.launch(jobs, self._transfers.upload))
            kept.clear()
        groups, self._numbers = self._numbers, {}
        for (_, dtype), numbers in groups.items():
            tensors, numbers.tensors, wide = (
                numbers.tensors,
                [],
                torch.float64 if dtype.is_floating_point else torch.int64,
            )
            joined = tensors[0].to(wide, copy=True) if len(tensors) == 1 else torch.cat(tensors).to(wide)
            numbers.words = self._transfers.add(joined.contiguous().view(torch.int64))

    def _add_span(self, span: Span) -> list[_Place]:
        values, hashed = span.values, gpu_jobs.is_hashed(span)
        if (kernel := self._kernel_on(values.device)) is None or not gpu_jobs.can_read(span):
            launch = _Launch()
            launch.first_programs = [0]
            launch.words = self._transfers.add(gpu_jobs.as_words(scan.scan(span), values.device))
            return [(launch, 0, span.wants, hashed, torch.float64)]
        launch, places = self._launches.get(kernel) or self._launches.setdefault(kernel, _Launch()), []
        for job in gpu_jobs.jobs_of(span, launch.programs):
            places.append((launch, len(launch.jobs), span.wants, hashed, values.dtype))
            launch.jobs.append(job)
            launch.first_programs.append(launch.programs)
            launch.programs += job.programs
        launch.spans.append(span)
        if type(values) is not nn.Parameter:
            self._bytes += min(values.nbytes, span.count * span.width * values.itemsize)
        return places


def _reading(kind: Any, exact: bool, hashed: int, places: list[_Place]) -> Reading:
    peak, invalid, sums = 0.0, False, [0.0] * 5
    for launch, index, wants, is_hashed, dtype in places:
        found = launch.scanned()[index]
        hashed, invalid = hashed + found.hashed * is_hashed, invalid or bool(found.invalid)
        if wants & PEAK:
            peak = max(peak, own if math.isfinite(own := found.peak(dtype)) else math.inf)
        if wants & SKETCH:
            sums = [ours + theirs for ours, theirs in zip(sums, found.sums, strict=True)]
    return reading(kind, exact, hashed, peak, invalid, sums)
