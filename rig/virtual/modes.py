"""Switching the two modes on and off in a thread.

The stacks are edited directly: the modes' own ``__enter__`` writes process-wide flags, which threads would race on,
and their ``__exit__`` pops whatever is on top.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import _C
from torch.utils._device import DeviceContext

from rig.patching import Function
from rig.virtual.dispatch import DeviceChecks
from rig.virtual.functions import DeviceNames
from rig.virtual.state import process, thread


class ModeStack(NamedTuple):
    mode: Any
    length: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def read(self) -> list[Any]:
        return [self.at(position) for position in range(self.length())]

    def write(self, modes: list[Any]) -> None:
        for mode in reversed(self.read()):
            # torch keeps its tracing modes in slots of their own, which are popped by key.
            key = getattr(mode, "_mode_key", None)
            self.pop() if key is None else _C._unset_dispatch_mode(key)
        for mode in modes:
            self.push(mode)


_STACKS = (
    ModeStack(
        DeviceNames(),
        _C._len_torch_function_stack,
        _C._get_function_stack_at,
        _C._push_on_torch_function_stack,
        _C._pop_torch_function_stack,
    ),
    ModeStack(
        DeviceChecks(),  # type: ignore[no-untyped-call]
        _C._len_torch_dispatch_stack,
        _C._get_dispatch_stack_at,
        _C._push_on_torch_dispatch_stack,
        lambda: _C._pop_torch_dispatch_stack(None),
    ),
)


@contextlib.contextmanager
def covered() -> Iterator[None]:
    """Have both modes on in this thread, unless it is suspended."""
    missing = [] if thread.suspended else [stack for stack in _STACKS if stack.mode not in stack.read()]
    for stack in missing:
        stack.push(stack.mode)
    try:
        yield
    finally:
        for stack in missing:
            stack.write([mode for mode in stack.read() if mode is not stack.mode])


def covering(callback: Function) -> Function:
    """Prepare a function that C++ will call, perhaps in a thread of its own, to run as it would here and now."""
    if thread.suspended:
        return callback
    device = thread.device

    def run(*args: Any) -> Any:
        before = thread.device, thread.in_callback
        thread.device, thread.in_callback = device, True
        try:
            with covered():
                return callback(*args)
        finally:
            thread.device, thread.in_callback = before

    return run


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Let this thread treat every tensor as the plain CPU tensor that it is, at full speed and changing no tag."""
    if not process.count or thread.suspended:
        yield
        return
    saved = [stack.read() for stack in _STACKS]
    for stack, modes in zip(_STACKS, saved, strict=True):
        stack.write([mode for mode in modes if mode is not stack.mode and not _names_a_gpu(mode)])
    thread.suspended = True
    try:
        yield
    finally:
        thread.suspended = False
        for stack, modes in zip(_STACKS, saved, strict=True):
            stack.write(modes)


def _names_a_gpu(mode: Any) -> bool:
    device: torch.device | None = mode.device if isinstance(mode, DeviceContext) else None
    return device is not None and device.type == "cuda"
