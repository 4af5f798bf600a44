"""Collects the spans of many reads, so that one launch on each device reads them all."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rig.hooks.host_copies import TransferFailed, Transfers, Words
from rig.sparse import gpu_jobs, scan
from rig.sparse.gpu_kernel import GpuKernel
from rig.sparse.host import Array
from rig.sparse.plans import Packed
from rig.sparse.reads import Kind, Read, Reading, Span, spans

_MOST_BYTES = 1 << 28  # of tensors that wait for a launch, since any but a parameter may be a temporary one


class Launched:
    """The reads of one launch on each device. It keeps no tensor alive."""

    def __init__(self) -> None:
        self.kinds: list[Kind] = []
        self.launches: list[tuple[Array, Words]] = []  # the jobs, and their totals
        self.complete = False  # until then, it is as if a transfer had failed
        self._readings: list[Reading] | None = None

    def readings(self) -> list[Reading]:
        if not self.complete:
            raise TransferFailed("the kernel was not launched")
        if self._readings is None:
            self._readings = gpu_jobs.readings(self.kinds, [(jobs, words.array()) for jobs, words in self.launches])
        return self._readings


class _Numbers:
    """Small tensors of one device and dtype, which one operation joins."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.length = 0
        self.words = Words()


class Batch:
    def __init__(self, transfers: Transfers, kernel_on: Callable[[torch.device], GpuKernel | None]) -> None:
        self._transfers, self._kernel_on = transfers, kernel_on
        self.launched = Launched()
        """Where the next read will be."""
        self._packed: defaultdict[GpuKernel, Packed] = defaultdict(Packed)
        self._latest: GpuKernel | None = None
        self._numbers: dict[tuple[torch.device, torch.dtype], _Numbers] = {}
        self._bytes = 0
        self.is_urgent = False  # the next kernel may make the device fail, and a value would explain why

    def add(self, read: Read) -> int:
        """Returns its index in `launched`, which may then be replaced."""
        kinds, kernel = self.launched.kinds, self._latest
        total = len(kinds)
        kinds.append(read.kind)
        size = 0 if kernel is None else kernel.plans.pack(read, total, self._packed[kernel])
        if not size and len(read.tensors) == 1:
            kernel, self._latest = self._latest, self._kernel_on(read.tensors[0].device)
            if self._latest is not None and self._latest is not kernel:
                size = self._latest.plans.pack(read, total, self._packed[self._latest])
        if size:
            self._bytes += 0 if type(read.tensors[0]) is nn.Parameter else size
        else:
            for span in spans(read):
                self._add_span(span, total)
        if self._bytes > _MOST_BYTES:
            self.launch()
        return total

    def add_numbers(self, tensor: Tensor) -> Callable[[], Any]:
        """The function gives `tensor.tolist()` once that has arrived."""
        floating, shape = tensor.is_floating_point(), tensor.shape
        if (numbers := self._numbers.get(key := (tensor.device, tensor.dtype))) is None:
            numbers = self._numbers[key] = _Numbers()
        place = slice(numbers.length, numbers.length + tensor.numel())
        numbers.tensors.append(tensor.detach().reshape(-1))
        numbers.length = place.stop
        return lambda: numbers.words.array()[place].view(np.float64 if floating else np.int64).reshape(shape).tolist()

    def launch(self) -> None:
        launched, packed = self.launched, self._packed
        self.launched, self._packed, self._bytes = Launched(), defaultdict(Packed), 0
        for kernel, own in packed.items():
            if own.records:
                totals = kernel.launch(jobs := gpu_jobs.jobs_of(own.records), self._transfers.upload)
                launched.launches.append((jobs, self._transfers.add(totals)))
        launched.complete = True
        groups, self._numbers = self._numbers, {}
        for (_, dtype), numbers in groups.items():
            tensors, numbers.tensors = numbers.tensors, []
            wide = torch.float64 if dtype.is_floating_point else torch.int64
            joined = tensors[0].to(wide, copy=True) if len(tensors) == 1 else torch.cat(tensors).to(wide)
            numbers.words = self._transfers.add(joined.contiguous().view(torch.int64))

    def _add_span(self, span: Span, total: int) -> None:
        values = span.values
        if (kernel := self._kernel_on(values.device)) is None or not gpu_jobs.can_read(span):
            words = self._transfers.add(gpu_jobs.as_words(scan.scan(span), values.device))
            self.launched.launches.append((gpu_jobs.jobs_of([gpu_jobs.record_of_words(span, total)]), words))
            return
        if span.digests is not None and gpu_jobs.must_be_zeroed(span):
            span.digests.zero_()
        self._packed[kernel].add(span, total, gpu_jobs.pieces(span))
        if type(values) is not nn.Parameter:
            self._bytes += min(values.nbytes, span.count * span.width * values.itemsize)
