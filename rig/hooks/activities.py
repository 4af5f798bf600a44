"""What this process has been doing lately, and since when.

NCCL returns as soon as a collective is queued, so the stack of a rank that waits does not show which code issued it.
"""

import time
from collections import deque

import torch

_recent: deque[tuple[float, str]] = deque([(0.0, "start-up")], maxlen=1024)


def begin(name: str) -> None:
    # Checkpointing makes forward passes inside a backward pass.
    if name != _recent[-1][1] and torch._C._current_graph_task_id() == -1:
        _recent.append((time.time(), name))


def current() -> str:
    return _recent[-1][1]


def at(moment: float) -> str | None:
    return next((name for since, name in reversed(_recent.copy()) if since <= moment), None)
