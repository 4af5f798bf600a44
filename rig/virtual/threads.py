"""Torch's modes are thread-local, so every thread has to be given them."""

import concurrent.futures.thread
import threading
from collections.abc import Callable
from typing import Any

import torch

from rig.patching import Patches
from rig.virtual.modes import covered, covering
from rig.virtual.state import note


def _run_covered(original: Callable[..., Any], *args: Any) -> Any:
    with covered():
        return original(*args)


def _add_callback(original: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
    return original(future, covering(callback))


def install(patches: Patches) -> None:
    # Subclasses override run(), but none overrides what calls it.
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_covered)
    # A pool's threads may be older than the emulation.
    patches.wrap(concurrent.futures.thread._WorkItem, "run", _run_covered)
    # A communication hook's callbacks run in gloo's threads.
    patches.wrap(torch._C.Future, "then", _add_callback)
    patches.wrap(torch._C.Future, "add_done_callback", _add_callback)


def note_older_threads() -> None:
    for other in threading.enumerate():
        pooled = other in concurrent.futures.thread._threads_queues
        if other is not threading.current_thread() and not other.daemon and not pooled:
            note(f"thread {other.name}", "started before the virtual GPUs, so its operations are not checked")
