"""Moves numbers between a GPU and the host through pinned memory, without waiting.

Whether a copy has arrived is read from that memory and not asked of CUDA. So any thread can ask, even during a
graph's capture, and what has arrived can still be read after a device-side assert, when every CUDA call raises.
"""

import ctypes
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from msgspec import Struct, field
from torch import Tensor

from rig.sparse.host import Array

SLOTS = 1024
_WIDTH = 2
_SMALLEST_BUFFER = 1 << 12  # words


class TransferFailed(Exception):
    """Numbers are missing, because their transfer from the device failed."""


def can_copy() -> bool:
    """`torch.func` refuses a write to a tensor from outside the function that it transforms."""
    return not torch._C._are_functorch_transforms_active()


class _Buffer:
    """int64 in the host's memory."""

    def __init__(self, size: int, pinned: bool) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        if pinned:  # freeing it records a CUDA event, which on a failed device would abort the process
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.tensor))
        self.array: Array = self.tensor.numpy()
        self.kind = size, pinned


class HostCopies:
    """For a few integers that must outlive a failure of the very next kernel."""

    def __init__(self) -> None:
        self._rings: dict[bool, _Buffer] = {}  # by whether it is pinned
        self._count = itertools.count()

    def add(self, numbers: Tensor) -> Array:
        """One or two numbers. They read as zeros until they have arrived, and last for `SLOTS` further calls."""
        if not can_copy():
            return np.zeros(numbers.numel(), np.int64)
        if (pinned := not numbers.is_cpu) not in self._rings:
            self._rings[pinned] = _Buffer(SLOTS * _WIDTH, pinned)
        ring, start = self._rings[pinned], next(self._count) % SLOTS * _WIDTH
        slot = slice(start, start + numbers.numel())
        ring.array[slot] = 0
        ring.tensor[slot].copy_(numbers.reshape(-1), non_blocking=True)
        return ring.array[slot]


class Words:
    """A vector of int64 on its way to the host."""

    def __init__(self) -> None:
        self.arrived: Array | None = None

    def array(self) -> Array:
        if self.arrived is None:
            raise TransferFailed("they did not arrive")
        return self.arrived


class _Transfer(Struct):
    """All that was computed on one stream. It is copied on that stream, so no stream ever waits for another."""

    tensors: list[Tensor] = []
    words: list[tuple[Words, int]] = []  # each with its length
    buffers: list[_Buffer] = []  # in use until it has arrived
    target: Array = field(default_factory=lambda: np.zeros(1, np.int64))  # a flag, then the words
    number: int = 0
    event: Any = None


class Transfers:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # it is held over calls to the device, which block if that hangs
        self._unsent: defaultdict[tuple[torch.device, Any], _Transfer] = defaultdict(_Transfer)  # by device and stream
        self._sent: deque[_Transfer] = deque()
        self._free: defaultdict[tuple[int, bool], list[_Buffer]] = defaultdict(list)
        self._ones: dict[tuple[torch.device, Any], Tensor] = {}
        self._number = 0

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def add(self, tensor: Tensor) -> Words:
        """The current stream has just been told to fill this vector, and nothing will change it."""
        words, device = Words(), tensor.device
        with self.lock:
            transfer = self._unsent[device, stream_of(device)]
            transfer.tensors.append(tensor)
            transfer.words.append((words, len(tensor)))
        return words

    def upload(self, numbers: Array, device: torch.device) -> Tensor:
        """For the current stream. The buffer is used again only once a later transfer on that stream has arrived."""
        with self.lock:
            buffer = self._take(len(numbers), device)
            buffer.array[: len(numbers)] = numbers
            tensor = torch.empty(len(numbers), dtype=torch.int64, device=device)
            tensor.copy_(buffer.tensor[: len(numbers)], non_blocking=buffer.kind[1] or tensor.is_cpu)
            self._unsent[device, stream_of(device)].buffers.append(buffer)
        return tensor

    def send(self) -> None:
        """Start to copy all that has been added."""
        with self.lock:
            self._number += 1
            unsent, self._unsent = self._unsent, defaultdict(_Transfer)
            for (device, stream), transfer in unsent.items():
                with on_stream(stream):
                    self._start(transfer, device, stream)

    def latest(self) -> int:
        """A number for all that has been sent so far."""
        return self._number

    def has_ended(self, number: int) -> bool:
        """Whether those transfers have all arrived or failed. It makes no call to torch."""
        with self.lock:
            while self._sent and self._sent[0].target[0]:
                self._receive(self._sent[0])
                self._sent.popleft()
            return not self._sent or self._sent[0].number > number

    def wait(self, number: int) -> None:
        """If this raises, `has_ended` holds all the same. The buffers of a failed transfer are never used again."""
        failure = None
        while True:
            with self.lock:
                if self.has_ended(number):
                    break
                transfer = self._sent[0]
            try:
                transfer.event.synchronize()  # without the lock, since a device may hang
            except RuntimeError as error:
                failure = failure or error
            with self.lock:
                if not transfer.target[0] and self._sent and self._sent[0] is transfer:
                    failure = failure or RuntimeError("a copy from the device has ended, and has not arrived")
                    self._sent.popleft()
        if failure is not None:
            raise failure

    def _start(self, transfer: _Transfer, device: torch.device, stream: Any) -> None:
        """A stream's copies end in order, so the flag that is copied last shows that the words are whole."""
        size = 1 + sum(length for _, length in transfer.words)
        buffer, later = self._take(size, device), stream is not None
        buffer.array[0] = 0
        if (one := self._ones.get((device, stream))) is None:
            one = self._ones[device, stream] = torch.ones(1, dtype=torch.int64, device=device)
        if tensors := transfer.tensors:
            buffer.tensor[1:size].copy_(torch.cat(tensors) if len(tensors) > 1 else tensors[0], non_blocking=later)
        buffer.tensor[:1].copy_(one, non_blocking=later)
        transfer.event = stream.record_event() if later else None
        transfer.buffers.append(buffer)
        transfer.tensors, transfer.target, transfer.number = [], buffer.array[:size], self._number
        self._sent.append(transfer)

    def _receive(self, transfer: _Transfer) -> None:
        """An exception from a signal handler may interrupt this, and it is then repeated."""
        numbers, start = transfer.target.copy(), 1
        for words, length in transfer.words:
            words.arrived, start = numbers[start : start + length], start + length
        transfer.target = numbers
        while transfer.buffers:
            buffer = transfer.buffers.pop()
            self._free[buffer.kind].append(buffer)

    def _take(self, size: int, device: torch.device) -> _Buffer:
        kind = max(_SMALLEST_BUFFER, 1 << (size - 1).bit_length()), device.type == "cuda"
        return self._free[kind].pop() if self._free[kind] else _Buffer(*kind)


def stream_of(device: torch.device) -> Any:
    """The current one. Copies from any other kind of device are waited for."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """The device is set first. `torch.cuda.stream` would end by selecting GPU 0, and so make a context there."""
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
