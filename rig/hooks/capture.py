"""Tracks whether a CUDA graph is being captured.

A kernel that a hook launched then would become part of the graph. Reading a value or querying an event, on any thread,
would make the capture fail.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

lock = threading.Lock()  # no capture begins while another thread holds it
graphs: set[int] = set()  # ids of torch's graphs between `capture_begin` and `capture_end`
listeners: list[Callable[[], None]] = []  # called whenever a hook finds a capture under way


def is_under_way() -> bool:
    # Asking a stream loads the driver, after which a forked child has no CUDA.
    if not graphs and not (torch.cuda.is_initialized() and _on_this_stream()):
        return False
    for listener in listeners:
        listener()
    return True


def _on_this_stream() -> bool:
    """For a capture that another library began."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # the device has failed, which the script's next call will show
        return False


class Refused(Exception):
    """A hook tried to use a tensor during a capture."""


class Refusing(TorchFunctionMode):
    """Ends a hook at its first use of a tensor, since a `with` statement cannot skip its body."""

    def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
        raise Refused
