"""Streams and events. Every operation has finished when its call returns, so there is nothing to wait for."""

import contextlib
import time
from typing import Any, Self

import torch

from rig.patching import Patches
from rig.virtual.runtime import do_nothing
from rig.virtual.state import note, thread
from rig.virtual.tags import CPU, device_name, parse_device


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._recorded is None or end_event._recorded is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        note("CUDA event timing", "measured the CPU")
        return (end_event._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = do_nothing


class Stream:
    cuda_stream = stream_id = 0

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        tag = parse_device("cuda" if device is None else device)
        self.device_index = CPU if tag is None else tag
        self.priority = priority
        self._outer_devices: list[int] = []

    @property
    def device(self) -> torch.device:
        return torch.device(device_name(self.device_index))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device_index == self.device_index

    def __hash__(self) -> int:
        return hash(self.device_index)

    def __enter__(self) -> Self:
        self._outer_devices.append(thread.device)
        _set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        thread.device = self._outer_devices.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    wait_event = wait_stream = synchronize = do_nothing


class _AnyStream(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Stream)

    def __call__(cls, *args: Any, **kwargs: Any) -> Stream:
        stream = Stream(*args, **kwargs)
        note("CUDA streams", "ran one after the other, so a missing synchronisation is not found")
        return stream


class PublicStream(metaclass=_AnyStream):
    """Replaces ``torch.cuda.Stream`` and ``torch.Stream``."""


def _set_stream(stream: Stream | None) -> None:
    if stream is not None and stream.device_index != CPU:
        thread.device = stream.device_index


def install(patches: Patches) -> None:
    for module in (torch, torch.cuda):
        patches.rebind(module, Stream=PublicStream, Event=Event)
    for module in (torch.cuda, torch.accelerator):
        patches.replace(module, "current_stream", Stream)
        patches.replace(module, "set_stream", _set_stream)
    patches.replace(torch.cuda, "default_stream", Stream)
    patches.replace(torch.cuda, "stream", lambda stream: contextlib.nullcontext() if stream is None else stream)
    # Its argument parser takes only real streams, and rejects ours before any mode is asked.
    patches.set(torch.Tensor, "record_stream", do_nothing)
